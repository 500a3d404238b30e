"""The interface through which `Metrics` reads a run, however that is stored."""

import abc
import functools
from collections.abc import Collection
from typing import NamedTuple

from jaxdata._files.file import File
from jaxdata._files.trees import Tree
from jaxdata._tensors.lazy import Lazy, whole
from jaxdata._tensors.views import Sliced, reshaped
from jaxdata.errors import DataError
from jaxdata.pythia._runs.choosing import Key, Steps, check_globs, choose_keys, matches


class StepTensors(NamedTuple):
    """One kind of tensors at one step. None of them has been read."""

    path: str
    tensors: dict[str, Lazy]
    layout: str
    """`torch` or `flax`: where kernels have their outputs, and images their channels."""
    num_heads: int | None = None


def unstacked(found: StepTensors, globs: list[str]) -> dict[str, Lazy]:
    """Splits the tensors of scanned layers along their first axis, as `name#0`, `name#1`, ..."""
    is_chosen = functools.partial(matches, "weights")
    check_globs(found.tensors, globs, found.path, is_chosen)
    tensors = {}
    for name, tensor in found.tensors.items():
        if not tensor.shape or not any(is_chosen(name, glob) for glob in globs):
            tensors[name] = tensor
            continue
        count, *shape = tensor.shape
        for at in range(count):
            layer = Sliced(tensor, (slice(at, at + 1), *whole(shape)))
            tensors[f"{name}#{at}"] = reshaped(layer, shape)
    return tensors


class RunStore(abc.ABC):
    """The storage of one run. It is pickled for worker processes, so it keeps no open tensors."""

    name: str
    """The name of the run in messages."""
    title: str
    """A shorter name, for the titles of tables."""
    is_remote = False
    is_computed = False
    """Whether a step's tensors are all made together, so that they are best used together."""
    kinds: Collection[str] = ("weights", "activations", "gradients")
    """The kinds of tensors that the run may have."""
    usual_kind = "weights"
    """The kind that is read if the user names none."""
    other_kinds = "To compute them, give run a Flax model and a batch, and for gradients a loss."
    """Tells the user how to get a kind that the run lacks."""

    def keys(self, kind: str, steps: Steps, gradient_steps: Steps = None) -> list[Key]:
        if kind.removesuffix("_mini") not in self.kinds:
            raise DataError(f"{self.name} has no {kind}. {self.other_kinds}")
        return choose_keys(
            self.name, kind, lambda wanted: self._keys_at(kind, wanted), steps, gradient_steps
        )

    @abc.abstractmethod
    def _keys_at(self, kind: str, steps: set[int] | None) -> Collection[Key]:
        """Returns the keys of `steps`, or of all steps for None. It may return others too."""

    @abc.abstractmethod
    def open(self, kind: str, key: Key) -> StepTensors:
        """Opens the tensors of a key that `keys` returned."""

    def matches(self, kind: str, name: str, glob: str) -> bool:
        return matches(kind, name, glob)

    def download_size(self, kind: str, key: Key) -> int:
        """The bytes that `open` would fetch."""
        return 0


class FileStore(RunStore):
    """A run with one file for each kind and key."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.name, self.is_remote = tree.name, tree.is_remote
        self.title = tree.name.rpartition("/")[2]
        self._paths: dict[tuple[str, Key], str] = {}
        self._files: dict[tuple[str, Key], File] = {}

    @abc.abstractmethod
    def _paths_at(self, kind: str, steps: set[int] | None) -> dict[Key, str]:
        """Returns the path of each key, relative to the tree."""

    def _keys_at(self, kind: str, steps: set[int] | None) -> Collection[Key]:
        paths = self._paths_at(kind, steps)
        self._paths |= {(kind, key): path for key, path in paths.items()}
        return paths

    def keys(self, kind: str, steps: Steps, gradient_steps: Steps = None) -> list[Key]:
        keys = super().keys(kind, steps, gradient_steps)
        # Worker processes get these files, and so read the same versions. A remote one costs a
        # request or a download, so it is found when it is first used.
        for key in () if self.is_remote else keys:
            self.file(kind, key)
        return keys

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_files": self._files.copy()}  # Another thread may be adding one.

    def file(self, kind: str, key: Key) -> File:
        if (kind, key) not in self._files:
            self._files[kind, key] = self.tree.file(self._paths[kind, key])
        return self._files[kind, key]

    def download_size(self, kind: str, key: Key) -> int:
        return self.tree.download_size(self._paths[kind, key])
