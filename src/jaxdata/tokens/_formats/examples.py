"""Turns a list of documents or examples, as people store them, into a shard of flat arrays."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._files.columns import Part
from jaxdata._tensors.pickles.placeholders import LazyArray
from jaxdata._util.fingerprint import fingerprint
from jaxdata._util.ranges import offsets_of
from jaxdata.errors import DataError, warn
from jaxdata.tokens._formats.example import Example as Example
from jaxdata.tokens._formats.example import sequence_starts
from jaxdata.tokens._formats.shard import IGNORE, LARGEST_ID, SIDES, EndsIndex, Kind, Shard

REFERENCE_KEYS = ("reference_chosen_logps", "reference_rejected_logps")
_MASK_KEYS = ("loss_mask", "completion_mask", "assistant_masks")
_FIELD_ENDINGS = (
    *("input_ids", "target_ids", "target_weights", "labels", "attention_mask"),
    *("position_ids", "seq_lens", "seq_lengths", *_MASK_KEYS, *REFERENCE_KEYS),
)
_ENCODER_FRAMES = ([101], [102]), ([0], [2])  # The first and last ids of BERT, and of RoBERTa.
_USE_PADDED = (
    "A corpus is for predicting the next token. For a classifier or a sequence-to-sequence model, "
    "give the data to jaxdata.padded or jaxdata.bucketed, which keep every key as it is."
)


class _NotForDecoders(Exception):
    """The example is valid, but is for an encoder or a sequence-to-sequence model."""


@dataclasses.dataclass
class Examples:
    """A parsed list of examples. For pairs, `items` alternate between chosen and rejected."""

    name: str
    items: list[Example]
    kind: Kind
    values: dict[str, np.ndarray]

    def flatten(self, format: str, lengths: Sequence[int] | None = None) -> Shard:
        """Joins the examples into a shard, with `lengths` tokens of each, or all but padding."""
        items, columns = self.items, dict[str, np.ndarray]()
        if self.kind != "documents":
            items = [item.shifted() for item in items]
        kept = [item.unpadded_length() for item in items] if lengths is None else lengths
        offsets = offsets_of(kept)

        def joined(arrays: Iterable[Any]) -> np.ndarray:
            parts = [array[:count] for array, count in zip(arrays, kept, strict=True) if count]
            return np.concatenate(parts) if parts else np.zeros(0, np.int32)

        columns["input_ids"] = self._ids("input_ids", joined(i.inputs for i in items), offsets)
        if self.kind != "documents":
            columns["target_ids"] = self._ids(
                "target_ids", joined(i.targets for i in items), offsets
            )
        if any(item.weights is not None for item in items):
            weights = (
                np.ones(len(i.inputs), "f4") if i.weights is None else i.weights for i in items
            )
            columns["target_weights"] = joined(weights).astype(np.float32)
        if any(item.seq_lens is not None for item in items):
            columns["segment_starts"] = marks = np.zeros(offsets[-1], np.uint8)
            for item, start, count in zip(items, offsets[:-1], kept, strict=True):
                if item.seq_lens is not None:
                    firsts = offsets_of(item.seq_lens)[:-1]
                    marks[start + firsts[firsts < count]] = 1
        checksum = fingerprint(columns, offsets, self.values)
        parts: dict[str, Part] = dict(columns)
        index = EndsIndex(offsets[1:])
        return Shard(
            self.name, format, parts, index, kind=self.kind, checksum=checksum, values=self.values
        )

    def _ids(self, key: str, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Checks the ids, and converts them to uint16 if they fit, or else to int32."""
        low, high = ids.min(initial=0), ids.max(initial=0)
        if low < 0 or high > LARGEST_ID:
            bad = ((ids < 0) & ((ids != IGNORE) | (key == "input_ids"))) | (ids > LARGEST_ID)
            if bad.any():
                place = int(bad.argmax())
                number = (offsets.searchsorted(place, "right") - 1) // (1 + (self.kind == "pairs"))
                raise DataError(
                    f"{self.name}, example {number}: {key} holds {ids[place]}, which is not a "
                    "token id. Only targets may be -100, and ids above 32,767 do not fit int16."
                )
        return ids.astype(np.uint16 if low >= 0 and high < 2**16 else np.int32, copy=False)


def parse_examples(name: str, records: Iterable[Any], ignore_index: int = IGNORE) -> Examples:
    items: list[Example] = []
    references: list[list[float]] = []
    is_pairs = has_references = False
    for number, record in enumerate(records):
        try:
            is_bare = not isinstance(record, Mapping)
            fields = {"input_ids": record} if is_bare else record
            fields = {key: value for key, value in fields.items() if value is not None}
            if not number and not is_bare:
                _refuse_encoder_data(name, fields)
            found = "chosen_input_ids" in fields, any(key in fields for key in REFERENCE_KEYS)
            if number and found != (is_pairs, has_references):
                raise ValueError("it differs from example 0 in its chosen_ or reference_ fields")
            is_pairs, has_references = found
            for prefix in SIDES if is_pairs else ("",):
                items.append(_example(fields, prefix, ignore_index))
            items[-1].is_bare = is_bare
            if is_pairs and has_references:
                references.append(
                    [_field(fields, key, "iuf", None).item() for key in REFERENCE_KEYS]
                )
        except DataError:
            raise
        except _NotForDecoders as error:
            raise DataError(f"{name}, example {number}: {error}") from None
        except (ValueError, TypeError) as error:
            raise DataError(f"{name}, example {number}: {error}. Fix or remove it.") from error
    if not items:
        raise DataError(f"{name} holds no examples. Give at least one.")
    values = dict(zip(REFERENCE_KEYS, np.array(references, np.float32).T, strict=False))
    has_targets = any(item.targets is not None for item in items)
    kind: Kind = "pairs" if is_pairs else "examples" if has_targets else "documents"
    return Examples(name, items, kind, values)


def _refuse_encoder_data(name: str, fields: Mapping[str, Any]) -> None:
    """Refuses a classifier's or seq2seq model's data, whose label and last token would be lost."""
    if "decoder_input_ids" in fields:
        raise _NotForDecoders(f"it has decoder_input_ids. {_USE_PADDED}")
    if "label" not in fields or "input_ids" not in fields:
        return
    ids = _field(fields, "input_ids", "iu").tolist()
    problem = (
        f"it has a label, which a corpus does not keep. {_USE_PADDED} To train a language model on "
        "the text, remove the label."
    )
    if "token_type_ids" in fields or (ids[:1], ids[-1:]) in _ENCODER_FRAMES:
        raise _NotForDecoders(problem)
    warn(f"{name}, example 0: {problem}")


def _shape_of(value: Any) -> tuple[int, ...]:
    return (
        (len(value),)
        if isinstance(value, list)
        else np.shape(value.array() if isinstance(value, LazyArray) else value)
    )


def is_field(key: object) -> bool:
    """Whether `parse_examples` may read the value under this key."""
    return isinstance(key, str) and key.endswith(_FIELD_ENDINGS)


def arrow_records(table: Any) -> Iterator[dict[str, Any]]:
    """The rows of an Arrow table, with its lists as NumPy arrays."""
    columns = [column.to_numpy() for column in table.columns]
    return (dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True))


def _field(fields: Mapping[str, Any], key: str, kinds: str, rank: int | None = 1) -> np.ndarray:
    if key not in fields:
        others = ", ".join(f"{name!s:.60}" for name in list(fields)[:30])
        raise ValueError(f"it has no {key}, only {others or 'nulls'}")
    value = fields[key]
    if isinstance(value, list) and value and isinstance(value[0], LazyArray):
        value = [item.array() for item in value]
    array = value.array() if isinstance(value, LazyArray) else np.asarray(value)
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if rank not in (None, array.ndim) or (array.size and array.dtype.kind not in kinds):
        wanted = "numbers" if "f" in kinds else "integers"
        raise ValueError(f"{key} is {array.dtype} of shape {array.shape}, not a list of {wanted}")
    return array.astype(np.int64) if array.dtype == np.uint64 else array


def _example(fields: Mapping[str, Any], prefix: str, ignore_index: int) -> Example:
    def optional(key: str, kinds: str, length: int | None) -> np.ndarray | None:
        if prefix + key not in fields:
            return None
        array = _field(fields, prefix + key, kinds)
        if length not in (None, len(array)):
            raise ValueError(f"{prefix}{key} has {len(array)} values, and should have {length}")
        return array

    inputs = _field(fields, prefix + "input_ids", "iu")
    if len(fields) == 1:
        return Example(inputs)
    size = len(inputs)
    seq_lens = optional("seq_lens" if prefix + "seq_lens" in fields else "seq_lengths", "iu", None)
    masks = [mask for key in _MASK_KEYS if (mask := optional(key, "biuf", size)) is not None]
    numbering = [
        _per_token_field(fields, prefix + key, size) for key in ("attention_mask", "position_ids")
    ]
    if (targets := optional("target_ids", "iu", size)) is not None:
        firsts = sequence_starts(*numbering)
        if masks or ignore_index != IGNORE:  # Here the masks line up with the shifted targets.
            targets = _masked(targets, [*masks, targets.astype(np.int64) != ignore_index])
        example = Example(inputs, targets, seq_lens=seq_lens)
    else:
        # The conventions of transformers and TRL, in which nothing is shifted yet.
        if (given := fields.get(prefix + "labels")) is not None and _shape_of(given) != (size,):
            raise _NotForDecoders(
                f"labels has the shape {_shape_of(given)}, and input_ids has {size} tokens. "
                f"{_USE_PADDED}"
            )
        labels = optional("labels", "iu", size)
        if masks:
            labels = _masked(inputs if labels is None else labels, masks)
        if (real := optional("attention_mask", "biuf", size)) is not None:
            inputs, labels = inputs[real != 0], None if labels is None else labels[real != 0]
            numbering = [None if each is None else each[real != 0] for each in numbering]
        firsts, own = sequence_starts(*numbering), len(inputs)
        if "prompt_input_ids" in fields:
            inputs, labels = _after_prompt(_field(fields, "prompt_input_ids", "iu"), inputs, labels)
            firsts = firsts + len(inputs) - own
        example = Example(inputs)
        if labels is not None or seq_lens is not None or prefix + "target_weights" in fields:
            example = _shifted(inputs, inputs if labels is None else labels, seq_lens)
    example.weights = optional("target_weights", "biuf", len(example.inputs))
    if example.weights is not None and not np.isfinite(example.weights).all():
        raise ValueError(f"{prefix}target_weights holds NaN or infinity")
    if seq_lens is not None:
        needed = example.unpadded_length()
        if not len(seq_lens) or seq_lens.min() < 0 or seq_lens.sum() < needed:
            raise ValueError(f"seq_lens is {seq_lens.tolist()}, and should cover {needed} tokens")
        example.seq_lens = np.minimum(seq_lens.astype(np.int64), len(example.inputs))
    return example.divided(firsts, was_shifted=targets is not None) if len(firsts) else example


def _per_token_field(fields: Mapping[str, Any], key: str, size: int) -> np.ndarray | None:
    """The field if it has one number for each token, and otherwise None, as for 2-D positions."""
    if key not in fields or _shape_of(fields[key]) != (size,):
        return None
    array = _field(fields, key, "biuf", None)
    return array if array.ndim == 1 else None


def _masked(ids: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
    return np.where(np.all(masks, axis=0), ids.astype(np.int64), IGNORE)


def _after_prompt(
    prompt: np.ndarray, inputs: np.ndarray, labels: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Puts the prompt in front, unless the labels show that it is there already."""
    if labels is not None and np.array_equal(inputs[: len(prompt)], prompt):
        return inputs, labels
    answer = inputs if labels is None else labels
    joined = np.concatenate([prompt, inputs]).astype(np.int64)
    return joined, np.append(np.full(len(prompt), IGNORE), answer.astype(np.int64))


def _shifted(inputs: np.ndarray, labels: np.ndarray, seq_lens: np.ndarray | None) -> Example:
    targets = labels[1:].astype(np.int64)
    if seq_lens is not None:
        lasts = np.cumsum(seq_lens, dtype=np.int64) - 1
        targets[lasts[(lasts >= 0) & (lasts < len(targets))]] = IGNORE
    return Example(inputs[:-1], targets, seq_lens=seq_lens)
