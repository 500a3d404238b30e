"""The way back: a model's weights under torch's names and layouts."""
