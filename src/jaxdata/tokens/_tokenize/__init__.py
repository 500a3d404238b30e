"""Turns text records into a corpus on disk.

`run` is the entry point. `fields` and `items` decide what a record means, and `chat` renders
conversations. `texts` and `encoder` make ids and loss masks. `driver` divides the input into
`tasks`, which `workers` run. `cutting` decides where shards end, `writer` writes them, and
`destination` guards the output folder.
"""

from jaxdata.tokens._tokenize.run import Tokenized, tokenize

__all__ = ["Tokenized", "tokenize"]
