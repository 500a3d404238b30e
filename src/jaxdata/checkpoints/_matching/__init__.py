"""Pairs the parameters of a model with the tensors of a checkpoint."""
