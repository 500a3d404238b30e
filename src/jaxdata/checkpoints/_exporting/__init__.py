"""Writes a model's weights back with torch's names and layouts."""
