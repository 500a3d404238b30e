"""The samples of allamo's loader (github.com/chrisociepa/allamo), in its order."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxdata._files.access import Access, access_with
from jaxdata._files.columns import SubsetColumn
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.paths import Paths, as_paths, is_folder, list_folder
from jaxdata._loading.source import Arrays, BaseSource
from jaxdata._util.ranges import Runs
from jaxdata.errors import DataError, checked_pad_id, warn, whole_number
from jaxdata.tokens._corpora.find import find_token_files
from jaxdata.tokens._corpora.load import integer_dtype
from jaxdata.tokens._corpora.sharded import ShardedCorpus
from jaxdata.tokens._formats import pickled
from jaxdata.tokens._formats.examples import Example, Examples, parse_examples
from jaxdata.tokens._formats.shard import IGNORE, Kind, RowsIndex, Shard
from jaxdata.tokens._formats.table import open_shard
from jaxdata.tokens._rows.fill import fill_batches
from jaxdata.tokens._rows.keys import blank_row, side_by_side
from jaxdata.tokens._rows.pieces import Stats

_SUFFIXES = (".bin", *pickled.SUFFIXES)


def allamo(
    paths: Paths,
    block_size: int,
    *,
    prefix: str = "train.",
    world_size: int = 1,
    pad_id: int = 0,
    ignore_index: int = IGNORE,
    weighted_loss: bool = False,
    skip_files: int = 0,
    dtype: DTypeLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "Allamo":
    """Makes a source of the same samples as allamo's loader gives, in the same order.

    Row `i * world_size + r` is the i-th sample of rank r, so a loader with no seed repeats a run.

    Args:
        paths: A folder, a list of files, or one string of files with commas between them.
        block_size: The number of inputs in a row. Longer examples are truncated.
        prefix: In a folder, only the files whose names begin with this are read.
        world_size: The run's number of ranks. As in allamo, each file repeats its first samples
            until it has a multiple of this many.
        pad_id: The input id that pads short examples.
        ignore_index: The target id that means no loss, both in the files and in the rows.
        weighted_loss: Whether to use the `target_weights` that the files store.
        skip_files: How many of the first files to leave out, as allamo does when it resumes.
        dtype: The dtype of raw `.bin` files. The default is uint16.
        storage_options: Options for fsspec, for paths that are URLs.

    Returns:
        A source whose rows have the keys of `pad`, or of `pairs` for DPO files. Its `stats` count
            what was truncated or skipped.
    """
    options = _Options(
        whole_number("block_size", block_size),
        whole_number("world_size", world_size),
        checked_pad_id(pad_id),
        whole_number("ignore_index", ignore_index, -(2**31)),
        bool(weighted_loss),
    )
    access = access_with(storage_options)
    found = _find(paths, prefix, access)
    if whole_number("skip_files", skip_files, 0) >= len(found):
        raise DataError(f"skip_files={skip_files} leaves none of {len(found)} files. Skip fewer.")
    source = Allamo(
        found[skip_files:], options, None if dtype is None else integer_dtype(dtype), access
    )
    for path in source.skipped:
        warn(f"{path} has too few samples for a world size of {world_size}, and is skipped.")
    source.stats.warn_of_losses(found[skip_files])
    return source


def _find(paths: Paths, prefix: str, access: Access) -> list[str]:
    found = set()
    for path in as_paths(paths):
        if is_folder(path, access):
            names = {each: os.path.basename(each) for each in list_folder(path, access)}
            listed = [p for p, n in names.items() if n.startswith(prefix) and n.endswith(_SUFFIXES)]
            if not listed:
                raise DataError(
                    f"{path} has no {', '.join(_SUFFIXES)} file that begins with {prefix!r}. "
                    "Check the folder, or give another prefix."
                )
        else:
            listed = (
                [path]
                if find_file(path, access)
                else [p.strip() for p in path.split(",") if p.strip()]
            )
        found |= {file.path for file in find_token_files(listed, access)}
    return sorted(found)


@dataclasses.dataclass(frozen=True)
class _Options:
    block_size: int
    world_size: int
    pad_id: int
    ignore_index: int
    weighted_loss: bool


class _StreamFile:
    """A file of plain tokens. Its samples do not overlap, and wrap around at the file's end."""

    def __init__(self, shard: Shard, options: _Options) -> None:
        self.corpus = ShardedCorpus([shard], None)
        self._width = options.block_size + 1
        total, step = self.corpus.num_tokens, options.world_size * self._width
        self.size = -(-total // step) * options.world_size if total >= step else 0
        self._wrapped = SubsetColumn(self.corpus.tokens, Runs([0, 0], [total, total]))
        self.stats = Stats(documents=1, tokens=self.size * options.block_size)
        if not self.size:
            self.stats = Stats(documents=1, dropped=1, lost_tokens=max(total - 1, 0))

    def read(self, samples: np.ndarray) -> Arrays:
        windows = self.corpus.check_ids(self._wrapped.windows(samples * self._width, self._width))
        shape = len(samples), self._width - 1
        return {
            "input_ids": windows[:, :-1].astype(np.int32),
            "target_ids": windows[:, 1:].astype(np.int32),
            "target_weights": np.ones(shape, np.float32),
            "segment_ids": np.ones(shape, np.int32),
            "positions": np.tile(np.arange(shape[1], dtype=np.int32), (shape[0], 1)),
        }


class _ListFile:
    """A file of examples. The first ones repeat at the end, so that every rank gets as many."""

    def __init__(self, examples: Examples, options: _Options) -> None:
        self._options = options
        limit, sides = options.block_size, 2 if examples.kind == "pairs" else 1
        items = [self._as_allamo_sees(item) for item in examples.items]
        pairs = np.array([item.unpadded_length() for item in items])
        real = [self._real_length(*both) for both in zip(examples.items, items, strict=True)]
        self._real = np.minimum(real, limit)
        self._lengths = np.minimum([len(item.inputs) for item in items], limit)
        kind: Kind = "pairs" if sides == 2 else "examples"
        flat = dataclasses.replace(examples, items=items, kind=kind)
        self.corpus = ShardedCorpus([flat.flatten("allamo", self._lengths.tolist())], None)

        count, world = len(items) // sides, options.world_size
        self.size = -(-count // world) * world if count >= world else 0
        targeted = self.corpus.has_targets(self.corpus.ends - self._lengths, self._lengths)
        repeated = np.arange(self.size * sides) % len(items)
        self.stats = Stats(
            documents=len(items),
            tokens=int(np.minimum(pairs, limit)[repeated].sum()),
            truncated=int((pairs > limit).sum()),
            lost_tokens=int(np.maximum(pairs - limit, 0).sum()),
            without_targets=int((~targeted).sum()),
        )
        if not self.size:
            self.stats = Stats(len(items), dropped=len(items), lost_tokens=int(pairs.sum()))

    def _as_allamo_sees(self, item: Example) -> Example:
        if item.is_bare:  # allamo keeps the last token as an input, with no target.
            return Example(item.inputs, np.append(item.inputs.astype(np.int64), IGNORE)[1:])
        item = item.shifted()
        return item if self._options.weighted_loss else dataclasses.replace(item, weights=None)

    @staticmethod
    def _real_length(stored: Example, seen: Example) -> int:
        if seen.seq_lens is not None:
            return min(int(seen.seq_lens.sum()), len(seen.inputs))
        return len(seen.inputs) if stored.is_bare else seen.unpadded_length()

    def read(self, samples: np.ndarray) -> Arrays:
        samples = samples % len(self.corpus)
        if self.corpus.kind != "pairs":
            return self._read_documents(samples)
        rows = side_by_side(
            self._read_documents(2 * samples), self._read_documents(2 * samples + 1)
        )
        return rows | {key: value[samples] for key, value in self.corpus.values.items()}

    def _read_documents(self, documents: np.ndarray) -> Arrays:
        options, lengths = self._options, self._lengths[documents]
        filled = lengths > 0
        starts = self.corpus.starts_of(documents)[filled]
        (rows,) = fill_batches(
            self.corpus,
            starts,
            lengths[filled],
            filled[None] * 1,
            options.block_size,
            options.pad_id,
        )
        padding = np.arange(options.block_size) >= self._real[documents, None]
        rows["segment_ids"][padding] = rows["positions"][padding] = 0
        rows["target_ids"][rows["target_ids"] == IGNORE] = options.ignore_index
        return rows


class Allamo(BaseSource):
    """The files' samples, one file after another. `stats` counts what was cut or skipped."""

    def __init__(
        self, paths: list[str], options: _Options, dtype: np.dtype | None, access: Access
    ) -> None:
        self._arguments = paths, options, dtype, access
        self._options = options
        parts = [_open(file, options, dtype) for file in find_token_files(paths, access)]
        self.skipped = [part.corpus.name for part in parts if not part.size]
        self._parts = [part for part in parts if part.size]
        if not self._parts:
            raise DataError(
                f"{paths[0]} has too few samples for block_size={options.block_size} and "
                f"world_size={options.world_size}, and no other file has enough. Use more data."
            )
        self._no_rows = self._parts[0].read(np.arange(0))
        for part in self._parts:
            if part.read(np.arange(0)).keys() != self._no_rows.keys():
                raise DataError(
                    f"{part.corpus.name} and {self._parts[0].corpus.name} hold different kinds of "
                    "samples, such as DPO pairs and text. Load them separately."
                )
        self._runs = Runs(np.zeros(len(self._parts)), [part.size for part in self._parts])
        blank = blank_row(options.block_size, segments=True, pad_id=options.pad_id)
        blank["target_ids"][:] = options.ignore_index
        first = self._parts[0].corpus
        if first.kind == "pairs":
            blank = side_by_side(blank, blank) | {key: np.zeros((), "f4") for key in first.values}
        super().__init__(self._runs.total, blank)
        capacity = len(self) * first.sides * options.block_size
        self.stats = sum((part.stats for part in parts), Stats(capacity=capacity))

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        for batch in indices:
            parts, samples = self._runs.run_of(batch), self._runs.origin(batch)
            rows = {
                k: np.empty((len(batch), *v.shape[1:]), v.dtype) for k, v in self._no_rows.items()
            }
            for part in np.unique(parts).tolist():
                for key, value in self._parts[part].read(samples[parts == part]).items():
                    rows[key][parts == part] = value
            yield rows

    def _identity(self) -> tuple[object, ...]:
        return "allamo", [part.corpus.fingerprint for part in self._parts], vars(self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Allamo, self._arguments


def _open(file: File, options: _Options, dtype: np.dtype | None) -> _StreamFile | _ListFile:
    if not file.name.endswith(pickled.SUFFIXES):
        return _StreamFile(open_shard(file, dtype), options)
    content = pickled.read_file(file, options.ignore_index)
    if isinstance(content, Shard) and isinstance(content.index, RowsIndex):
        content = parse_examples(file.path, content.tokens[:].reshape(content.index.count, -1))
    return (
        _StreamFile(content, options) if isinstance(content, Shard) else _ListFile(content, options)
    )
