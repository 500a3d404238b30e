"""Finds the rules for a model: by shapes and names, or by running it against a trace."""
