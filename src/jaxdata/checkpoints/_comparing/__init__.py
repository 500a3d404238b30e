"""Proves a port layer by layer against a trace, and names the cause where it differs."""
