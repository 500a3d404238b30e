"""Text records, tokenizers and chat templates, for corpora and calibration sets."""
