"""From text records to a corpus on disk.

`fields` and `items` say what a record means, and `chat` renders conversations. `texts` and
`encoder` make ids and masks. `driver` divides the input into `tasks`, which `workers` run. `writer`
makes shards, `destination` guards the folder, and `run` joins them.
"""

from jaxdata.tokens._tokenize.run import Tokenized, tokenize

__all__ = ["Tokenized", "tokenize"]
