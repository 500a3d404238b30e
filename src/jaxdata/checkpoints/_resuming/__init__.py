"""Continues a torch run: reads its optimizer, its step, and whatever else was saved.

A parameter is *stepped* if torch's optimizer has updated it, and so has state for it.
"""
