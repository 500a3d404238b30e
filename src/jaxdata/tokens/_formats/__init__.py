"""The formats of token files. `table` lists them, and each reader returns a `Shard`."""
