"""Tensors that are read lazily, and the formats that store them. `formats` lists those."""
