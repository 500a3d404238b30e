"""How each type of layer stores the tensors of the corresponding torch layer."""
