"""Orbax checkpoints: a folder with a zarr array for each leaf."""
