"""Rows and batches as values: their nesting, their conversion to arrays, and stacking."""
