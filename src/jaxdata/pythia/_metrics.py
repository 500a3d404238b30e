"""The tensors of a training run, as a source that reads one layer at a time."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata import checkpoints
from jaxdata._files.access import is_url
from jaxdata._files.destinations import check_new_file
from jaxdata._files.file import File
from jaxdata._files.paths import PathLike, as_path
from jaxdata._loading.source import Arrays, BaseSource
from jaxdata._tensors.lazy import Lazy, in_c_order
from jaxdata._util.fingerprint import spread
from jaxdata._util.progress import Progress, transfer
from jaxdata._util.threads import map_ahead, map_waiting
from jaxdata.errors import DataError, check_choice
from jaxdata.pythia._arrow import as_dataset
from jaxdata.pythia._layers import as_globs, check_globs, matching, tensors_in
from jaxdata.pythia._run import KINDS, METRICS_ROOT, Key, RunFolder, Steps, listed, plain

_BYTES_AHEAD = 1 << 28


def metrics(
    kind: str,
    size: str,
    *,
    root: PathLike = METRICS_ROOT,
    steps: Steps = None,
    gradient_steps: Steps = None,
    layers: str | Sequence[str] | None = None,
    revision: str | None = None,
    download: bool = False,
    cache_bytes: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> "Metrics":
    """Lists a run's files, and reads the names of the layers from the first.

    Args:
        kind: `weights`, `activations`, `gradients`, or `gradients_mini` for the first two
            gradient steps of each checkpoint.
        size: Such as `70m`: a folder in `models/`.
        root: A hub id, a folder or a URL.
        steps, gradient_steps: Those to read, each of which must be there. By default all.
        layers: A glob of names, or several.
        revision: Of the hub's repository.
        download: Fetches whole files into the hub's cache. Otherwise a layer comes by ranges,
            unless its file is in that cache already.
        cache_bytes: The size of a local cache for those ranges.
        storage_options: For fsspec; or `{"token": ...}` for the hub.
    """
    check_choice("kind", kind, KINDS)
    globs = as_globs(layers)
    run = RunFolder(
        root, size, revision, storage_options, cache_bytes=cache_bytes, download=download
    )
    return Metrics(run, kind, run.paths(kind, steps, gradient_steps), globs)


class Metrics(BaseSource):
    """Records of `checkpoint_step`, `layer_name`, `data`, and for gradients `gradient_step`.

    They go by step, then by gradient step, then in each file's own order of layers.

    Attributes:
        steps, layers: Those that were chosen.
    """

    def __init__(self, run: RunFolder, kind: str, paths: dict[Key, str], globs: list[str]) -> None:
        self.name, self.kind = run.name, kind
        self.is_remote = run.tree.is_remote
        self._tree = run.tree
        self._globs = globs
        self._paths = paths
        self._keys = list(paths)
        # Worker processes get these, and so read the same versions. A remote one costs a request
        # or a download, so it is found when it is first used.
        self._files = {} if self.is_remote else {k: run.tree.file(p) for k, p in paths.items()}
        self._indexes: dict[Key, tuple[File, dict[str, Lazy]]] = {}
        self.steps = list(dict.fromkeys(key.step for key in paths))
        file, tensors = self._index(self._keys[0])
        check_globs(list(tensors), globs, file.path)
        self.layers = matching(tensors, globs)
        super().__init__(len(paths) * len(self.layers))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_indexes": {}, "_files": self._files.copy()}

    def gradient_steps(self, step: int) -> list[int]:
        """Those of a checkpoint."""
        return [g for _, g in self.keys_at(step) if g is not None]

    def keys_at(self, step: int) -> list[Key]:
        step = plain(step)
        return [key for key in self._keys if key.step == step]

    def get(self, step: int, layer: str, gradient_step: int | None = None) -> np.ndarray:
        """One tensor. Of its file, only the headers and that tensor's bytes are read."""
        return next(self.arrays_at([(self._key(step, gradient_step), plain(layer))]))

    def across(self, layer: str, *, progress: Progress | None = None) -> np.ndarray:
        """One layer at every step, and for gradients at every gradient step, stacked."""
        return self._stacked([(key, plain(layer)) for key in self._keys], progress)

    @functools.cached_property
    def nbytes(self) -> int:
        """Of all the records' data, if every file is like the first."""
        return len(self._keys) * sum(self._tensor(self._keys[0], n).nbytes for n in self.layers)

    def cost(self, places: Sequence[tuple[Key, str]]) -> int:
        """The bytes that `arrays_at` counts: the tensors, and the files yet to be downloaded."""
        return sum(self._sizes(places)) + sum(self._downloads(places).values())

    def arrays_at(
        self,
        places: Sequence[tuple[Key, str]],
        progress: Progress | None = None,
        *,
        complete: bool = False,
    ) -> Iterator[np.ndarray]:
        """Tensors in turn, with the next few on their way.

        If they are to be `complete`, a file with other chosen layers than the first is an error.
        """
        remote, sizes = self.is_remote, self._sizes(places)
        ahead = min(_BYTES_AHEAD // max([1, *sizes]) + 1, 16) if remote else 1
        with transfer(self.cost(places), progress, remote=remote) as advance:
            self._open(places, advance, complete=complete)
            tensors = (self._tensor(*place) for place in places)
            alone = len(places) == 1
            arrays = (
                map(_read, tensors)
                if alone
                else map_ahead(_read, tensors, ahead=ahead, threads=ahead)
            )
            for size, array in zip(sizes, arrays, strict=True):
                advance(size)
                yield array

    def read_batches(self, indices: np.ndarray) -> Iterator[Arrays]:
        for batch in indices:
            places = self._places(batch.tolist())
            rows = {"checkpoint_step": np.array([key.step for key, _ in places], np.int64)}
            if self.kind.startswith("gradients"):
                rows["gradient_step"] = np.array([key[1] for key, _ in places], np.int64)
            rows["layer_name"] = np.array([layer for _, layer in places], object)
            yield rows | {"data": self._stacked(places, None)}

    def to_dataset(
        self,
        path: PathLike | None = None,
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> Any:
        """A `datasets.Dataset` with the original columns: in memory, or mapped from `path`."""
        if path is not None:  # Now, and not after the downloads.
            if is_url(path := as_path(path)):
                raise DataError(
                    f"A Dataset is mapped from a local file, and {path} is none. Give one."
                )
            check_new_file(path, overwrite=overwrite)
        places = list(itertools.product(self._keys, self.layers))
        with transfer(self.cost(places), progress, remote=self.is_remote) as advance:
            self._open(places, advance, complete=True)
            places = self._places(range(len(self)))  # In each file's own order.
            arrays = self.arrays_at(places, by_increments(advance))
            return as_dataset(places, arrays, self.fingerprint, path, overwrite)

    def convert(
        self, destination: PathLike, *, overwrite: bool = False, progress: Progress | None = None
    ) -> None:
        """Writes an Orbax checkpoint to `destination/{step}` for each step, nested at the dots.

        Gradients are under their gradient step.
        """
        folders = {step: f"{as_path(destination).rstrip('/')}/{step}" for step in self.steps}
        for folder in () if overwrite else folders.values():  # Now, and not hours into the work.
            if os.path.isdir(folder) and os.listdir(folder):
                raise DataError(
                    f"{folder} exists. Give another name, other steps, or overwrite=True "
                    "(--overwrite)."
                )
        places = list(itertools.product(self._keys, self.layers))
        with transfer(self.cost(places), progress, remote=self.is_remote) as advance:
            self._open(places, advance, complete=True)
            for step, folder in folders.items():
                tensors = {
                    (layer if key[1] is None else f"{key[1]}.{layer}"): self._tensor(key, layer)
                    for key in self.keys_at(step)
                    for layer in self.layers
                }
                checkpoints.write(
                    tensors, folder, overwrite=overwrite, progress=by_increments(advance)
                )

    def _identity(self) -> tuple[object, ...]:
        def sampled(key: Key) -> np.ndarray:
            """Values and not bytes, since a pickle also holds the addresses that torch had."""
            tensor = self._tensor(key, self.layers[-1])
            rank = len(tensor.shape)
            return tensor.read(
                [slice(-256 if axis == rank - 1 else -1, None) for axis in range(rank)]
            )

        keys = [self._keys[i] for i in spread(len(self._keys), 32)]
        samples = map_waiting(sampled, keys, remote=self.is_remote)
        return "pythia", self.kind, self._keys, self.layers, samples

    def _key(self, step: int, gradient_step: int | None) -> Key:
        step, gradient_step = plain(step), plain(gradient_step)
        if (key := Key(step, gradient_step)) in self._keys:  # A list, as these may be unhashable.
            return key
        if step not in self.steps:
            problem = f"step {step!r}. Choose among: {listed(self.steps)}"
        elif present := self.gradient_steps(step):
            problem = (
                f"gradient_step={gradient_step!r} at step {step}. Choose among: {listed(present)}"
            )
        else:
            problem = "gradient steps. Leave out gradient_step"
        raise DataError(f"These {self.kind} of {self.name} have no {problem}.")

    def _sizes(self, places: Sequence[tuple[Key, str]]) -> list[int]:
        """If every file is like that of the first place."""
        return [self._tensor(places[0][0], layer).nbytes for _, layer in places]

    def _downloads(self, places: Sequence[tuple[Key, str]]) -> dict[Key, int]:
        keys = dict.fromkeys(key for key, _ in places if key not in self._indexes)
        return {key: self._tree.download_size(self._paths[key]) for key in keys}

    def _open(
        self, places: Sequence[tuple[Key, str]], advance: Callable[[int], None], *, complete: bool
    ) -> None:
        """Indexes the files, many at a time."""
        downloads = self._downloads(places)
        if self.is_remote and downloads:
            indexes = map_ahead(self._index, downloads, ahead=256, threads=32)
            for size, _ in zip(downloads.values(), indexes, strict=True):
                advance(size)
        for key in dict.fromkeys(key for key, _ in places) if complete else ():
            self._layers_of(key)

    def _index(self, key: Key) -> tuple[File, dict[str, Lazy]]:
        if key not in self._indexes:
            file = self._files[key] = self._files.get(key) or self._tree.file(self._paths[key])
            self._indexes[key] = file, tensors_in(file)
        return self._indexes[key]

    def _layers_of(self, key: Key) -> list[str]:
        file, tensors = self._index(key)
        chosen = matching(tensors, self._globs)
        if odd := set(chosen) ^ set(self.layers):
            raise DataError(
                f"{file.path} and the first step's file do not both have {min(odd)!r}. They come "
                "from different runs: choose the steps of one, or the layers of both."
            )
        return chosen

    def _places(self, indices: Sequence[int]) -> list[tuple[Key, str]]:
        places = [divmod(index, len(self.layers)) for index in indices]
        keys = [self._keys[number] for number in dict.fromkeys(number for number, _ in places)]
        orders = map_waiting(self._layers_of, keys, remote=self.is_remote)
        order_of = dict(zip(keys, orders, strict=True))
        return [(key := self._keys[number], order_of[key][layer]) for number, layer in places]

    def _tensor(self, key: Key, layer: str) -> Lazy:
        file, tensors = self._index(key)
        if not isinstance(layer, str) or layer not in tensors:
            raise DataError(f"{file.path} has no layer {layer!r}. It has: {listed(tensors, 6)}.")
        return tensors[layer]

    def _stacked(self, places: list[tuple[Key, str]], progress: Progress | None) -> np.ndarray:
        if len(places) == 1:
            return next(self.arrays_at(places, progress))[None]
        first = self._tensor(*places[0]) if places else self._tensor(self._keys[0], self.layers[0])
        stacked = np.empty((len(places), *first.shape), first.dtype)
        for number, array in enumerate(self.arrays_at(places, progress) if places else ()):
            if (array.shape, array.dtype) != (first.shape, first.dtype):
                (key, layer), (first_key, first_layer) = places[number], places[0]
                raise DataError(
                    f"{self.name}: {layer!r} at step {key.step} is {array.dtype} {array.shape}, "
                    f"and {first_layer!r} at step {first_key.step} is {first.dtype} {first.shape}. "
                    "A batch needs one shape: choose with layers=, such as '*.attention.dense'."
                )
            stacked[number] = array
        return stacked


def _read(tensor: Lazy) -> np.ndarray:
    return in_c_order(tensor.read())


def by_increments(advance: Callable[[int], None]) -> Progress:
    before = 0

    def progress(done: int, _total: int | None) -> None:
        nonlocal before
        advance(done - before)
        before = done

    return progress
