"""JAX functions on batches of tokens."""
