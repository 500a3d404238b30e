"""Sources of fixed-length rows, made from a corpus."""
