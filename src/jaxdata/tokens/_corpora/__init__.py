"""Corpora: finding token files, and joining their shards into one stream of documents."""
