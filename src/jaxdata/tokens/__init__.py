"""Token files, the rows that are made from them, and JAX transforms for those rows."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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

# Importing JAX and ml_dtypes takes a second, which the workers of `tokenize` should not pay.
_MODULE_OF = {
    "Corpus": "_corpora.corpus",
    "PackedBatch": "_transforms.pack_batch",
    "Planned": "_rows.pack",
    "Stats": "_rows.pieces",
    "Tokenized": "_tokenize",
    "allamo": "_rows.allamo",
    "attention_mask": "_transforms.segments",
    "blocks": "_rows.blocks",
    "cross_entropy": "_transforms.segments",
    "from_arrays": "_corpora.load",
    "id_range": "_corpora.summary",
    "load": "_corpora.load",
    "megatron": "_megatron.rows",
    "pack": "_rows.pack",
    "pack_batch": "_transforms.pack_batch",
    "pad": "_rows.pack",
    "pairs": "_rows.pack",
    "positions": "_transforms.segments",
    "segment_ids": "_transforms.segments",
    "summarize": "_corpora.summary",
    "tokenize": "_tokenize",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
