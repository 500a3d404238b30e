"""The formats of record files. `table` lists them."""
