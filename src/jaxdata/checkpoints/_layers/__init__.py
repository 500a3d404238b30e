"""How each type of layer keeps the tensors of its torch twin."""
