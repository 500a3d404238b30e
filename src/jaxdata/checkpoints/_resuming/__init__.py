"""Continues a torch run: its optimizer, its step, and all else that is saved beside weights."""
