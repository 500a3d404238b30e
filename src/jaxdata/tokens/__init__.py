"""Token files, the rows that are made from them, and JAX transforms for those rows."""

from jaxdata.tokens._corpora.corpus import Corpus
from jaxdata.tokens._corpora.load import from_arrays, load
from jaxdata.tokens._corpora.summary import id_range, summarize
from jaxdata.tokens._megatron.rows import megatron
from jaxdata.tokens._rows.allamo import allamo
from jaxdata.tokens._rows.blocks import blocks
from jaxdata.tokens._rows.pack import Planned, pack, pad, pairs
from jaxdata.tokens._rows.pieces import Stats
from jaxdata.tokens._tokenize import Tokenized, tokenize
from jaxdata.tokens._transforms.pack_batch import PackedBatch, pack_batch
from jaxdata.tokens._transforms.segments import (
    attention_mask,
    cross_entropy,
    positions,
    segment_ids,
)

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
    "megatron",
    "pack",
    "pack_batch",
    "pad",
    "pairs",
    "positions",
    "segment_ids",
    "summarize",
    "tokenize",
]
