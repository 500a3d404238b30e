"""Traces: what each layer of a torch model was given and returned, to check a port against."""
