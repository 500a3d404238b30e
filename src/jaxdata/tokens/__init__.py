"""Token files, the rows that are made from them, and JAX transforms for those rows."""

from jaxdata.tokens._blocks import blocks
from jaxdata.tokens._corpus import Corpus
from jaxdata.tokens._load import load
from jaxdata.tokens._summary import summarize
from jaxdata.tokens._tokenize import Tokenized, tokenize
from jaxdata.tokens._transforms import attention_mask, cross_entropy, positions, segment_ids

__all__ = [
    "Corpus",
    "Tokenized",
    "attention_mask",
    "blocks",
    "cross_entropy",
    "load",
    "positions",
    "segment_ids",
    "summarize",
    "tokenize",
]
