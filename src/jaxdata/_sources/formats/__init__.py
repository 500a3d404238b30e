"""The formats of data set files. `table` lists them."""
