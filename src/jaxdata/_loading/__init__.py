"""Sources, the order of their rows, and the loader that puts batches of them on devices."""
