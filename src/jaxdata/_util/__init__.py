"""Helpers that know nothing of files, tensors or text."""
