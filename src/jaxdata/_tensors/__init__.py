"""Lazy tensors, and the checkpoint formats that store them. `formats` has the table of formats.

A *lazy* tensor knows its shape and dtype, and reads its values only on request. A *box* is a
rectangular part of a tensor, given as one slice for each axis.
"""
