"""The public functions that take any data. They check their arguments, and call `as_source`."""
