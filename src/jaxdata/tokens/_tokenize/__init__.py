"""From text records to a corpus on disk.

`fields` and `items` say what a record means, `chat` renders conversations, `encoder` makes ids and
masks, `writer` makes shards, `destination` guards the folder, and `run` joins them.
"""

from jaxdata.tokens._tokenize.run import Tokenized, tokenize

__all__ = ["Tokenized", "tokenize"]
