"""Batches that are made row by row: here, in threads, or in worker processes."""
