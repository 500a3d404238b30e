"""The tensors of a training run, as a source that reads one layer at a time."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxdata._files.access import is_url
from jaxdata._files.destinations import check_new_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._loading.source import Arrays, BaseSource
from jaxdata._tensors.lazy import Lazy, in_c_order
from jaxdata._util.fingerprint import spread
from jaxdata._util.progress import Progress, by_increments, transfer
from jaxdata._util.threads import map_ahead, map_waiting
from jaxdata.errors import DataError, check_choice
from jaxdata.pythia._arrow import as_dataset
from jaxdata.pythia._runs.choosing import (
    KINDS,
    Key,
    Layers,
    Steps,
    TensorChoice,
    as_globs,
    check_globs,
    listed,
    plain,
)
from jaxdata.pythia._runs.converted import OWN_OUTPUT, write_step
from jaxdata.pythia._runs.store import RunStore, StepTensors, unstacked

_BYTES_AHEAD = 1 << 28


class Metrics(BaseSource):
    """One kind of tensors from a training run, as `run` and `metrics` return it.

    Give it to `analyze`, or read tensors with `get` and `across`. It is also a source, whose
    records have `checkpoint_step`, `layer_name` and `data`, and for gradients `gradient_step`.
    Records are ordered by step, then by gradient step, and then as the layers are in their file.

    Attributes:
        kind: `"weights"`, `"activations"`, `"gradients"` or `"gradients_mini"`.
        steps: The chosen steps, in rising order.
        layers: The names of the chosen layers.
    """

    def __init__(self, store: RunStore, choice: TensorChoice) -> None:
        self.name, self.title, self.kind = store.name, store.title, choice.kind
        self.is_remote, self.is_computed = store.is_remote, store.is_computed
        self._store, self._choice = store, choice
        self._keys = store.keys(choice.kind, choice.steps, choice.gradient_steps)
        self._indexes: dict[Key, StepTensors] = {}
        self.steps = list(dict.fromkeys(key.step for key in self._keys))
        first, match = self.first, functools.partial(store.matches, self.kind)
        earlier = [name for name in first.tensors if self._is_in(name, choice.earlier_globs)]
        if not earlier:
            check_globs(first.tensors, choice.earlier_globs[-1], first.path, lambda *_: False)
        check_globs(earlier, choice.globs, first.path, match)
        self.layers = self._matching(first.tensors)
        super().__init__(len(self._keys) * len(self.layers))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_indexes": {}}

    def __repr__(self) -> str:
        steps = f"{len(self.steps):,} steps from {self.steps[0]:,} to {self.steps[-1]:,}"
        return f"Metrics({self.kind} of {self.name}, {len(self.layers):,} layers, {steps})"

    @property
    def first(self) -> StepTensors:
        return self._index(self._keys[0])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each chosen layer at the first step, by name."""
        return {name: self.first.tensors[name].shape for name in self.layers}

    def of(
        self,
        kind: str | None = None,
        *,
        steps: Steps = None,
        gradient_steps: Steps = None,
        layers: Layers = None,
    ) -> "Metrics":
        """Opens the same run with another kind of tensors, other steps or fewer layers.

        Args:
            kind: The kind of tensors. By default, it stays the same.
            steps: The steps to read instead. They may be any of the run's.
            gradient_steps: For gradients, the training steps whose gradients are read.
            layers: A glob or a list of globs, which chooses among the layers that were chosen
                before.

        Returns:
            A new `Metrics`. This one does not change.
        """
        old = self._choice
        check_choice("kind", kind := kind or old.kind, KINDS)
        if gradient_steps is None and kind.startswith("gradients"):
            gradient_steps = old.gradient_steps
        steps = old.steps if steps is None else steps
        choice = TensorChoice.of(kind, steps, gradient_steps, as_globs(layers), old.stacked)
        # Earlier globs are not checked again: one may match a weight, but no activation.
        earlier = (*old.earlier_globs, old.globs)
        return Metrics(self._store, dataclasses.replace(choice, earlier_globs=earlier))

    def path(self, step: int) -> str:
        """Returns the path of the checkpoint or file that `step` is read from."""
        gradient_step = next(iter(self.gradient_steps(step)), None)
        return self._index(self._key(step, gradient_step)).path

    def gradient_steps(self, step: int) -> list[int]:
        """Returns the training steps whose gradients are stored with the checkpoint at `step`.

        The list is empty unless these tensors are gradients.
        """
        return [g for _, g in self.keys_at(step) if g is not None]

    def keys_at(self, step: int) -> list[Key]:
        step = plain(step)
        return [key for key in self._keys if key.step == step]

    def get(self, step: int, layer: str, gradient_step: int | None = None) -> np.ndarray:
        """Reads one tensor, without reading the other tensors of its file.

        Args:
            step: One of `steps`.
            layer: The layer's whole name.
            gradient_step: For gradients, one of `gradient_steps(step)`.

        Returns:
            A NumPy array, in the shape and dtype in which it is stored.
        """
        return next(self.arrays_at([(self._key(step, gradient_step), plain(layer))]))

    def across(self, layer: str, *, progress: Progress | None = None) -> np.ndarray:
        """Reads one layer at every step.

        Args:
            layer: The layer's whole name.
            progress: A function that is called with the number of bytes read so far, and their
                total.

        Returns:
            A NumPy array of `[steps, ...]`. For gradients, the first axis has an entry for each
            gradient step of each step.
        """
        return self._stacked([(key, plain(layer)) for key in self._keys], progress)

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of all the chosen tensors, assuming that every step is like the first."""
        return len(self._keys) * sum(self._tensor(self._keys[0], n).nbytes for n in self.layers)

    def cost(self, places: Sequence[tuple[Key, str]]) -> int:
        """Returns the bytes that `arrays_at` will report: tensors, and files yet to download."""
        return sum(self._sizes(places)) + sum(self._downloads(places).values())

    def arrays_at(
        self,
        places: Sequence[tuple[Key, str]],
        progress: Progress | None = None,
        *,
        complete: bool = False,
    ) -> Iterator[np.ndarray]:
        """Yields the tensors in order, and reads the next few in the background.

        With `complete`, it is an error if a file's chosen layers differ from the first file's.
        """
        remote, sizes = self.is_remote, self._sizes(places)
        ahead = min(_BYTES_AHEAD // max([1, *sizes]) + 1, 16) if remote else 1
        with transfer(self.cost(places), progress, remote=remote) as advance:
            self._open(places, advance, complete=complete)
            tensors = (self._tensor(*place) for place in places)
            # A model must run in this thread, since other threads do not see the current mesh.
            alone = len(places) == 1 or self.is_computed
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
        """Returns all records as a `datasets.Dataset`, with the columns of the published metrics.

        Args:
            path: A local Arrow file to write, from which the data set is memory-mapped. By default,
                the data set is held in memory.
            overwrite: Whether to replace the file if it exists.
            progress: A function that is called with the number of bytes read so far, and their
                total.
        """
        if path is not None:  # Check the path before any download.
            if is_url(path := as_path(path)):
                raise DataError(
                    f"A Dataset is mapped from a local file, but {path} is a URL. Give a path."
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
        """Writes the chosen tensors as one Orbax checkpoint for each step, which `run` can open.

        Names are nested at their dots, and gradients are nested under their gradient step. If a
        module and the modules inside it both have activations, its own is stored under `_output`.
        Each checkpoint also notes the kind and the layout of its tensors.

        Args:
            destination: The folder to write to. Each step goes into `destination/{step}`.
            overwrite: Whether to replace steps that already exist there.
            progress: A function that is called with the number of bytes read so far, and their
                total.
        """
        folders = {step: f"{as_path(destination).rstrip('/')}/{step}" for step in self.steps}
        for folder in () if overwrite else folders.values():  # Check before the long work.
            if os.path.isdir(folder) and os.listdir(folder):
                raise DataError(
                    f"{folder} exists. Give another name, other steps, or overwrite=True "
                    "(--overwrite)."
                )
        places = list(itertools.product(self._keys, self.layers))
        with transfer(self.cost(places), progress, remote=self.is_remote) as advance:
            self._open(places, advance, complete=True)
            parents = {n[:at] for n in self.layers for at, each in enumerate(n) if each == "."}
            names = {layer: layer + OWN_OUTPUT * (layer in parents) for layer in self.layers}
            for step, folder in folders.items():
                tensors = {
                    (name if key[1] is None else f"{key[1]}.{name}"): self._tensor(key, layer)
                    for key in self.keys_at(step)
                    for layer, name in names.items()
                }
                write_step(
                    tensors, folder, self.kind, self.first, overwrite, by_increments(advance)
                )

    def _identity(self) -> tuple[object, ...]:
        def sampled(key: Key) -> np.ndarray:
            """Samples values, as a pickle's bytes also hold torch's memory addresses."""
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
        if (key := Key(step, gradient_step)) in self._keys:  # A bad step may be unhashable.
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
        """Returns each tensor's size, assuming that all files are like that of the first place."""
        return [self._tensor(places[0][0], layer).nbytes for _, layer in places]

    def _downloads(self, places: Sequence[tuple[Key, str]]) -> dict[Key, int]:
        keys = dict.fromkeys(key for key, _ in places if key not in self._indexes)
        return {key: self._store.download_size(self.kind, key) for key in keys}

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

    def _index(self, key: Key) -> StepTensors:
        if key not in self._indexes:
            found = self._store.open(self.kind, key)
            if self._choice.stacked and self.kind != "activations":
                found = found._replace(tensors=unstacked(found, self._choice.stacked))
            self._indexes[key] = found
        return self._indexes[key]

    def _is_in(self, name: str, lists: Iterable[list[str]]) -> bool:
        match = functools.partial(self._store.matches, self.kind, name)
        return all("*" in globs or any(map(match, globs)) for globs in lists)

    def _matching(self, names: Iterable[str]) -> list[str]:
        lists = (self._choice.globs, *self._choice.earlier_globs)
        return [name for name in names if self._is_in(name, lists)]

    def _layers_of(self, key: Key) -> list[str]:
        file = self._index(key)
        chosen = self._matching(file.tensors)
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
        path, tensors, *_ = self._index(key)
        if not isinstance(layer, str) or layer not in tensors:
            raise DataError(f"{path} has no layer {layer!r}. It has: {listed(tensors, 6)}.")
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
