"""The entries of transformers' `config.json` that follow from the shapes of the tensors."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxdata._tensors.lazy import Lazy

VOCABULARY = ("vocab_size", "src_vocab_size", "tgt_vocab_size", "decoder_vocab_size")
_POSITIONS = ("n_positions", "n_ctx", "max_position_embeddings")
_POSITIONS_OF_SPEECH = ("max_source_positions", "max_target_positions")
_CLASSIFIER = re.compile(
    r"(classifier|score|qa_outputs|(classifier|classification_head)\.out_proj)\.weight"
)


def size_keys(name: str) -> tuple[str, ...]:
    """The keys that may state this tensor's number of rows, judging by the tensor's name."""
    if re.search(r"(?<![a-z])(wpe|pos(?!t))", name):
        return _POSITIONS + _POSITIONS_OF_SPEECH
    return ("type_vocab_size",) if "token_type" in name else VOCABULARY


def parts(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A model of several parts has a configuration for each, such as `text_config`."""
    yield config
    for key, each in config.items():
        if isinstance(each, dict) and key != "quantization_config":
            yield from parts(each)


def stated(config: dict[str, Any] | None, keys: tuple[str, ...]) -> set[int]:
    sizes = (part.get(key) for part in parts(config or {}) for key in keys)
    return {size for size in sizes if isinstance(size, int)}


def _changes(
    before: Mapping[str, Lazy], after: Mapping[str, Lazy]
) -> Iterator[tuple[str, int, int]]:
    """The tensors of which one axis has changed, with its old size and its new one."""
    for name in after:
        if name in before and len(old := before[name].shape) == len(new := after[name].shape):
            sizes = [(a, b) for a, b in zip(old, new, strict=True) if a != b]
            if len(sizes) == 1:
                yield name, *sizes[0]


def with_sizes(
    config: dict[str, Any], before: Mapping[str, Lazy], after: Mapping[str, Lazy]
) -> dict[str, Any]:
    sizes = {
        (key, old): new for name, old, new in _changes(before, after) for key in size_keys(name)
    }
    config = copy.deepcopy(config)
    for part in parts(config):
        part |= {key: sizes.get((key, x), x) for key, x in part.items() if isinstance(x, int)}
    return config


def labels(
    config: dict[str, Any],
    before: Mapping[str, Lazy],
    after: Mapping[str, Lazy],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """The label entries for a resized head. A config with no such entries means two labels."""
    count = len(config.get("id2label") or ()) or config.get("num_labels") or 2
    sizes = {
        new for name, old, new in _changes(before, after) if old == count and "embed" not in name
    }
    sizes |= {after[n].shape[0] for n in after if n not in before and _CLASSIFIER.fullmatch(n)}
    entries: dict[str, Any] = {}
    names = given.get("id2label")
    if "model_type" in config and len(sizes) == 1 and (size := sizes.pop()) != count:
        entries = {key: size for key in ("num_labels", "_num_labels") if key in config}
        names = names or {str(number): f"LABEL_{number}" for number in range(size)}
    if names:
        entries |= {"id2label": names, "label2id": {x: int(n) for n, x in names.items()}}
    return entries
