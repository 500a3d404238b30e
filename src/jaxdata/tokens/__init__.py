"""Token files, the rows that are made from them, and JAX transforms for those rows."""

from jaxdata.tokens._allamo import allamo
from jaxdata.tokens._blocks import blocks
from jaxdata.tokens._corpus import Corpus
from jaxdata.tokens._load import from_arrays, load
from jaxdata.tokens._pack import Planned, pack, pad, pairs
from jaxdata.tokens._pack_batch import PackedBatch, pack_batch
from jaxdata.tokens._pieces import Stats
from jaxdata.tokens._summary import id_range, summarize
from jaxdata.tokens._tokenize import Tokenized, tokenize
from jaxdata.tokens._transforms import attention_mask, cross_entropy, positions, segment_ids

__all__ = [
    "Corpus",
    "PackedBatch",
    "Planned",
    "Stats",
    "Tokenized",
    "allamo",
    "attention_mask",
    "blocks",
    "cross_entropy",
    "from_arrays",
    "id_range",
    "load",
    "pack",
    "pack_batch",
    "pad",
    "pairs",
    "positions",
    "segment_ids",
    "summarize",
    "tokenize",
]
