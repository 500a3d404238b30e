"""Where the tensors of a run come from: one module for each way of storing them."""
