"""Runs laid out as Pythia's metrics are published: `models/{size}/checkpoint_{step}/...`."""

import re
from collections.abc import Mapping
from typing import Any

from jaxdata._files.access import access_with
from jaxdata._files.file import File
from jaxdata._files.paths import PathLike, natural_order
from jaxdata._files.trees import Tree, open_tree
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.plain_pickle import as_tensor, load_pickle
from jaxdata._util import limits
from jaxdata._util.threads import map_waiting
from jaxdata.checkpoints._shared import layout_by_names
from jaxdata.errors import DataError, whole_number
from jaxdata.pythia._runs.choosing import Key, matches_whole
from jaxdata.pythia._runs.steps import numbered
from jaxdata.pythia._runs.store import FileStore, StepTensors

METRICS_ROOT = "rdiehlmartinez/pythia-training-metrics"
EVALS_ROOT = "rdiehlmartinez/pythia-training-evals"
_HEADS = {"14m": 4, "70m": 8, "160m": 12, "410m": 16, "1b": 8, "1.4b": 16, "2.8b": 32, "6.9b": 32}
_GRADIENTS = re.compile(r"checkpoint_gradients_(mini_)?([0-9]{1,18})\.pickle")


def open_size(
    root: PathLike,
    size: str,
    revision: str | None,
    storage_options: Mapping[str, Any] | None,
    *,
    cache_bytes: int = 0,
    download: bool = False,
) -> "PublishedRun":
    access = access_with(storage_options, cache_bytes=whole_number("cache_bytes", cache_bytes, 0))
    tree = open_tree(root, revision, access, download=download)
    # The root may also be the `models` folder itself.
    parent = "models/" if (sizes := tree.names("models")) else ""
    sizes = sizes or tree.names("")
    if not isinstance(size, str) or size not in sizes:
        listed = ", ".join(natural_order(each for each in sizes if each[:1] != "."))
        raise DataError(
            f"{tree.name} has no size {size!r}. "
            + (f"Choose among: {listed}." if parent else "Give the folder that holds models/.")
        )
    return PublishedRun(tree, f"{parent}{size}/")


def is_published(tree: Tree, names: list[str]) -> bool:
    """Whether a folder with these names in it is that of one size."""
    first = next(iter(numbered(names, "checkpoint_").values()), None)
    return first is not None and any(
        name.startswith("checkpoint_") and name.endswith(".pickle") for name in tree.names(first)
    )


class PublishedRun(FileStore):
    """One size of the published metrics. Only the folders of the chosen steps are listed."""

    kinds = ("weights", "activations", "gradients", "evals")

    def __init__(self, tree: Tree, prefix: str = "") -> None:
        super().__init__(tree)
        self.name = f"{tree.name}/{prefix}".rstrip("/")
        self.title = self.name.rpartition("/")[2]
        found = numbered(tree.names(prefix.rstrip("/")), "checkpoint_")
        self._folders = {step: prefix + name for step, name in found.items()}

    def _paths_at(self, kind: str, steps: set[int] | None) -> dict[Key, str]:
        folders = {s: folder for s, folder in self._folders.items() if not steps or s in steps}
        listings = map_waiting(self.tree.names, list(folders.values()), remote=self.is_remote)
        return {
            Key(step, gradient_step): f"{folder}/{name}"
            for (step, folder), names in zip(folders.items(), listings, strict=True)
            for gradient_step, name in _of_kind(kind, names).items()
        }

    def open(self, kind: str, key: Key) -> StepTensors:
        tensors = _tensors_in(file := self.file(kind, key))
        return StepTensors(file.path, tensors, layout_by_names(tensors), _HEADS.get(self.title))

    def matches(self, kind: str, name: str, glob: str) -> bool:
        """Matches whole names, since here weights are named after their modules too."""
        return matches_whole(name, glob)


def _of_kind(kind: str, names: list[str]) -> dict[int | None, str]:
    if not kind.startswith("gradients"):
        name = "evals.json" if kind == "evals" else f"checkpoint_{kind}.pickle"
        return {None: name} if name in names else {}
    files = list(filter(None, map(_GRADIENTS.fullmatch, names)))
    found: dict[int | None, str] = {int(each[2]): each[0] for each in files if not each[1]}
    if kind == "gradients_mini":
        found |= {int(each[2]): each[0] for each in files if each[1]}
    return found


def _tensors_in(file: File) -> dict[str, Lazy]:
    """Returns a pickle's tensors by name. The keys of nested dicts are joined with dots."""
    tensors: dict[str, Lazy] = {}
    seen: set[int] = set()  # A small pickle that shares dicts can have endless paths.

    def add(saved: dict[Any, Any], above: tuple[str, ...]) -> None:
        seen.add(id(saved))
        for key, value in saved.items():
            is_named = isinstance(key, str) or (bool(above) and type(key) is int)
            path = (*above, str(key) if is_named else "a key")
            name, tensor = ".".join(path), as_tensor(value)
            may_nest = id(value) not in seen and len(path) < limits.DEEPEST_CHECKPOINT
            if (
                is_named
                and isinstance(value, dict)
                and may_nest
                and len(name) < limits.LONGEST_NAME
            ):
                add(value, path)
            elif not is_named or tensor is None:
                raise DataError(
                    f"{file.path}: {name!r} is not a named tensor. Write a dict from each "
                    "layer's name to its tensor or array."
                )
            elif name in tensors:
                raise DataError(f"{file.path} has two tensors named {name!r}. Rename one.")
            else:
                tensors[name] = tensor

    if isinstance(saved := load_pickle(file), dict):
        add(saved, ())
    if not tensors:
        raise DataError(f"{file.path} holds no dict of tensors by name. Copy or write it again.")
    return tensors
