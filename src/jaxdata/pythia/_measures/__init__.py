"""The formulas: pure JAX functions of arrays."""
