"""The results of analyses, as text and as plots."""
