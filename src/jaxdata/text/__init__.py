"""Tokenizers and chat templates, as tokenized corpora and calibration sets both use them."""
