"""Tells token files from other arrays beside them with the same suffix, such as masks."""

import os
import re

from jaxdata.errors import DataError, warn
from jaxdata.tokens._formats.olmo import token_paths_of

_PART = r"([-_.](part|shard|chunk|of|document|[0-9]+))*"
_ORDER = "Megatron's order of samples"
_MASK, _LABELS = "a mask", "labels"
_CONTENTS = {
    _ORDER: r"(doc(ument)?|sample|shuffle|dataset)_(idx|index)",
    _MASK: r"(labels?|loss|attention|attn|completion|assistant)_masks?([-_.].*)?|masks?" + _PART,
    _LABELS: "labels?" + _PART,
    "positions": r"(position_ids|positions|segment_ids|token_type_ids)" + _PART,
    "an index": r"(offsets|lengths|lens|seqlens)" + _PART + "|idx|index|indices",
}
_NAMES = {
    content: re.compile(rf"(^|[-_.])({pattern})\.(npy|bin|pt)$", re.IGNORECASE)
    for content, pattern in _CONTENTS.items()
}


def _content_of(path: str) -> str | None:
    name = os.path.basename(path)
    return next((content for content, names in _NAMES.items() if names.search(name)), None)


def without_companions(paths: list[str]) -> list[str]:
    """The paths that are named like token files. Warns of each other one that goes unused."""
    others = {path: content for path in paths if (content := _content_of(path))}
    kept = [path for path in paths if path not in others]
    if others and not kept:
        path, content = next(iter(others.items()))
        # A name such as drug_labels.bin may well be that of tokenized text.
        if content != _MASK and path.endswith(".bin"):
            warn(f"{path} is read as tokens, though its name suggests {content}. Check the path.")
            return paths
        raise DataError(
            f"{path} holds {content}, going by its name, and not tokens. Give the token file or "
            "its folder; or if this one does hold tokens, rename it."
        )
    named = set(kept)
    unused = [
        path
        for path, content in others.items()
        if not (content == _ORDER and path.endswith(".npy"))
        and named.isdisjoint(token_paths_of(path))
    ]
    if unused:
        path = next((path for path in unused if others[path] in (_MASK, _LABELS)), unused[0])
        more = f" So are {len(unused) - 1:,} more." * (len(unused) > 1)
        warn(
            f"{path} holds {others[path]}, going by its name, so it is left out and has no effect "
            f"on the loss.{more} A loss mask is used if it is named like its token file, as "
            "labels_mask_0.npy is like token_ids_0.npy; check that the token file is there. "
            "tokens.from_arrays takes labels. Otherwise, name only the token files."
        )
    return kept
