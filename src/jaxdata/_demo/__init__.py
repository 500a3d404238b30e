"""What `jaxdata demo` runs: a small, complete training loop to read and to copy."""
