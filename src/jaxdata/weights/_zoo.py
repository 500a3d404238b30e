"""A zoo of models as a source of tokens."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxdata._files.access import Access, access_with
from jaxdata._files.find import find_file
from jaxdata._loading.source import Arrays, BaseSource
from jaxdata._tensors.collection import number_in
from jaxdata._util import buffers
from jaxdata._util.fingerprint import fingerprint, spread
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, whole_number
from jaxdata.weights._host import encode_into
from jaxdata.weights._models import TensorFilter, find_members, name_of
from jaxdata.weights._reader import Reader
from jaxdata.weights._tokenizer import Tokenizer

_FLOAT32 = np.dtype(np.float32)
_SAMPLES, _SAMPLE_BYTES, _SAMPLE_VALUES = 8, 2048, 64


def zoo(
    checkpoints: Any,
    tokenizer: Tokenizer,
    *,
    window: int | None = None,
    condition: ArrayLike | Callable[[Any], ArrayLike] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "Zoo":
    """Rows of `tokens`, `mask`, `coordinates`, `token_index` and `checkpoint_id`.

    Args:
        checkpoints: What `fit` takes. They need not be the ones that it was given.
        tokenizer: From `fit` or `load_tokenizer`.
        window: Cuts each model into rows of this many consecutive tokens, the last one masked
            past the end. A window reads only its own bytes.
        condition: Adds the key `condition`: an array with a row for each model, or a function of
            the path (or tree), which is called once for each.
        storage_options: For fsspec, where a path is a URL.
    """
    if not isinstance(tokenizer, Tokenizer):
        raise DataError("zoo needs a tokenizer from weights.fit or weights.load_tokenizer.")
    access = access_with(storage_options)
    members = find_members(checkpoints, access)
    conditions = None
    if condition is not None:
        given = [condition(member) for member in members] if callable(condition) else condition
        try:
            conditions = np.array(given)
        except ValueError:
            raise DataError("The conditions differ in shape. Give each model the same.") from None
        if conditions.shape[:1] != (len(members),) or conditions.dtype.kind not in "biuf":
            raise DataError(
                f"condition is {conditions.dtype} of shape {conditions.shape}. Give numbers, with "
                f"a row for each of the {len(members):,} models."
            )
    length = tokenizer.num_tokens if window is None else whole_number("window", window)
    return Zoo(members, tokenizer, length, conditions, access)


def from_name(*fields: str) -> Callable[[str], np.ndarray]:
    """A `condition` that reads numbers from the names of a file and of its folders.

    >>> from_name("class")("zoo/0012_acc0.9310_class0314_vit.pth").item()
    314
    """

    def condition(path: str) -> np.ndarray:
        numbers = [number_in(str(path), field) for field in fields]
        if None in numbers:
            field = fields[numbers.index(None)]
            raise DataError(
                f"{path} has no part such as _{field}12, {field}_12 or {field}=12 in its name or "
                "its folders. Check the field, or give the zoo as a table."
            )
        return np.array(numbers[0] if len(fields) == 1 else numbers)

    return condition


class Zoo(BaseSource):
    """What `zoo` returns. `paths` has the file of each `checkpoint_id`, or None for a tree."""

    def __init__(
        self,
        members: list[Any],
        tokenizer: Tokenizer,
        length: int,
        conditions: np.ndarray | None,
        access: Access,
    ) -> None:
        self._members = members
        self.paths = [each if isinstance(each, str) else None for each in members]
        self._tokenizer = tokenizer
        self._length = length
        self._conditions = conditions
        self._access = access
        self._windows = -(-tokenizer.num_tokens // length)
        self._readers: dict[int, Reader] = {}
        super().__init__(len(members) * self._windows)
        self.blank = {
            key: np.broadcast_to(np.zeros((), value.dtype), value.shape[1:])
            for key, value in self.read([]).items()
        }

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        tokenizer, grid = self._tokenizer, self._tokenizer.grid
        for batch in indices:
            models, windows = np.divmod(batch, self._windows)
            tokens = buffers.empty((len(batch), self._length, tokenizer.token_size), _FLOAT32)
            for model, window, out in zip(models.tolist(), windows.tolist(), tokens, strict=True):
                encode_into(tokenizer, self._reader(model), window * self._length, out)
            places = windows[:, None] * self._length + np.arange(self._length)
            real = places < grid.num_tokens
            places *= real
            whole = self._length == grid.num_tokens
            rows = {
                "tokens": tokens,
                # Whole models share one read-only mask, which is a quarter of their size.
                "mask": np.broadcast_to(grid.mask, tokens.shape)
                if whole
                else grid.mask_of(grid.counts[places] * real),
                "coordinates": grid.coordinates[places] * real[..., None],
                "token_index": places.astype(np.int32),
                "checkpoint_id": models.astype(np.int32),
            }
            if self._conditions is not None:
                rows["condition"] = self._conditions[models]
            yield rows

    def _reader(self, model: int) -> Reader:
        if model not in self._readers:
            member = self._members[model]
            self._readers[model] = self._tokenizer.reader(
                member, name_of(member, model), self._access
            )
        return self._readers[model]

    def _identity(self) -> tuple[object, ...]:
        remote = any(isinstance(member, str) and "://" in member for member in self._members)
        samples = map_waiting(self._sample, range(len(self._members)), remote=remote)
        return "zoo", self._tokenizer.fingerprint, self._length, self._conditions, samples

    def _sample(self, model: int) -> str:
        member = self._members[model]
        # Blocks from all over a file would miss a few chosen tensors, such as adapters.
        whole = self._tokenizer.selection == TensorFilter() and isinstance(member, str)
        if whole and not member.endswith(".json") and (file := find_file(member, self._access)):
            starts = spread(max(file.size - _SAMPLE_BYTES, 0) + 1, _SAMPLES).tolist()
            return fingerprint(file.size, [file.read(start, _SAMPLE_BYTES) for start in starts])
        entries = self._tokenizer.entries
        values = [np.empty(min(entry.size, _SAMPLE_VALUES), np.float32) for entry in entries]
        with self._reader(model).opened() as fill:
            for number in (sampled := spread(len(entries), _SAMPLES).tolist()):
                fill(number, 0, values[number], len(values[number]))
        return fingerprint([values[number] for number in sampled])

    def __reduce__(self) -> tuple[Any, ...]:
        return Zoo, (self._members, self._tokenizer, self._length, self._conditions, self._access)
