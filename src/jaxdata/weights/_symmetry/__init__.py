"""The permutations of hidden units that leave a model's function alone."""
