"""Opens all that a training run has saved, and finds its optimizers, schedulers and step."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxdata._files.access import Access, access_with
from jaxdata._files.decoding import read_json
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.hub.ids import is_hub_id
from jaxdata._files.paths import PathLike, as_path
from jaxdata._tensors import distributed
from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.file_names import is_of_a_run
from jaxdata._tensors.formats import format_of
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.pickles.placeholders import Placeholder
from jaxdata._tensors.pickles.plain import plain_tree
from jaxdata._util.parsing import parsing
from jaxdata.checkpoints._locate import SeveralCheckpoints, locate
from jaxdata.errors import DataError

_TRAINER_STATE = "trainer_state.json"
_BESIDE_WEIGHTS = {
    "optimizer.pt": "optimizer",
    "optimizer.bin": "optimizer",
    "scheduler.pt": "scheduler",
    "scheduler.bin": "scheduler",
    "training_args.bin": "arguments",
}
"""The files of transformers' Trainer and of Accelerate, and the keys that they get in the tree."""
_ARGUMENTS = ("arguments", "hyper_parameters", "args", "hparams")
_STEPS = ("global_step", "step", "iteration", "iter_num")


@dataclasses.dataclass(frozen=True)
class SavedTraining:
    path: str
    access: Access
    tree: dict[Any, Any]
    """Plain values and lazy tensors."""
    arguments_key: Any = None
    is_folder: bool = False
    """Whether the weights are in a file of their own, and not in `tree`."""

    @property
    def is_trainer(self) -> bool:
        return self.is_folder and "log_history" in self.tree

    @functools.cached_property
    def optimizers(self) -> dict[str, dict[str, Any]]:
        """The state dict of each optimizer, by its dotted key."""
        return dict(self._find(is_optimizer))

    @functools.cached_property
    def schedulers(self) -> list[dict[str, Any]]:
        return [each for _, each in self._find(_is_scheduler)]

    @property
    def has_weights(self) -> bool:
        if not self.is_folder:
            found = self._find(lambda each: is_optimizer(each) or _is_weight(each))
            return any(_is_weight(each) for _, each in found)
        try:
            return not is_of_a_run(locate(self.path, self.access).name)
        except SeveralCheckpoints as error:
            return not all(map(is_of_a_run, error.names))

    @property
    def steps(self) -> dict[str, int]:
        """What the training loop has saved as its step, by key."""
        found = {key: as_count(self.value(key)) for key in _STEPS}
        return {key: step for key, step in found.items() if step is not None}

    @property
    def scheduler_counts(self) -> set[int]:
        """How often each scheduler was stepped, except ReduceLROnPlateau."""
        timed = search(self.schedulers, lambda each: _has(each, "last_epoch"))
        counts = (as_count(each["last_epoch"]) for _, each in timed if "patience" not in each)
        return {count for count in counts if count is not None}

    def value(self, key: str) -> Any:
        """Looks a key up at the top level, beside an optimizer, or in a `train_state`."""
        beside = search(self.tree, lambda each: _holds(each, is_optimizer))
        places = [self.tree, *(each for _, each in beside)]
        places += [each.get("train_state") for each in places]
        return next((number(each[key]) for each in places if _has(each, key)), None)

    def _find(self, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
        """A run's arguments are left out, since its settings may look like any state."""
        return search({k: v for k, v in self.tree.items() if k != self.arguments_key}, is_wanted)


def open_run(path: PathLike, storage_options: Mapping[str, Any] | None) -> SavedTraining:
    path, access = as_path(path), access_with(storage_options)
    if is_hub_id(path):
        raise DataError(
            f"{path} does not exist. If it is a hub id, download the checkpoint with its "
            "optimizer, and give the folder."
        )
    file = find_file(path, access)
    folder = os.path.dirname(file.path) if file else path.rstrip("/")
    if file is None or _BESIDE_WEIGHTS.get(file.name) == "optimizer":
        tree = _files_in(folder, access, needs_trainer=file is not None)
        if tree.keys() - {"arguments"}:
            return SavedTraining(folder, access, tree, "arguments", is_folder=True)
    saved = _load(file := file or locate(path, access))
    tree = _plain(saved, file)
    tree = tree if isinstance(tree, dict) else {}
    objects = saved.items() if isinstance(saved, dict) else ()
    namespaces = [k for k, v in objects if isinstance(v, Placeholder) and "Namespace" in v.name]
    key = next((k for k in (*_ARGUMENTS, *namespaces) if isinstance(tree.get(k), dict)), None)
    return SavedTraining(path, access, tree, key)


def _files_in(folder: str, access: Access, needs_trainer: bool) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    if file := find_file(f"{folder}/{_TRAINER_STATE}", access, optional=True):
        with parsing(file.path, "a Trainer's state"):
            tree = read_json(file, dict[str, Any])
    elif needs_trainer:
        return {}
    for name, key in _BESIDE_WEIGHTS.items():
        if key not in tree and (file := find_file(f"{folder}/{name}", access, optional=True)):
            tree[key] = _plain(_load(file), file)
    return tree


def _load(file: File) -> object:
    if file.name.endswith(".json"):  # An index of shards, which hold only tensors.
        return {}
    if (format := format_of(file)).name == "torch.distributed":
        return distributed.read(file, with_values=True).tree
    return format.read(file).tree


def _plain(saved: object, file: File) -> Any:
    with parsing(file.path, "a checkpoint"):
        return plain_tree(saved)


def search(tree: Any, is_wanted: Callable[[Any], bool], key: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost values that are wanted, with their dotted keys."""
    if is_wanted(tree):
        yield key, tree
    elif isinstance(tree, dict | list | tuple):
        for inner, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from search(each, is_wanted, f"{key}.{inner}" if key else str(inner))


def is_optimizer(value: Any) -> bool:
    """`flatten_optimizer_state_dict` makes keys such as `param_groups.fc.weight.lr`."""
    keys = value if isinstance(value, dict) else ()
    return any(str(key).partition(".")[0] == "param_groups" for key in keys)


def _is_scheduler(value: Any) -> bool:
    """Whether it is a torch or timm scheduler. A script may save its own `last_epoch`."""
    return any(_has(value, key) for key in ("base_lrs", "_last_lr", "_schedulers", "base_values"))


def _is_weight(value: Any) -> bool:
    return isinstance(value, Lazy) and bool(value.shape) and is_float(value.dtype)


def _has(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value


def _holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and any(map(is_wanted, value.values()))


def number(value: Any) -> Any:
    """A tensor with no axes becomes a Python number. All else stays."""
    if not isinstance(value, Lazy) or value.shape:
        return value
    for check in value.checks():
        check()
    return value.read().item()


def as_count(value: Any) -> int | None:
    """The value as an int if it is a count, and otherwise None. Adam stores counts as floats."""
    value = number(value)
    return int(value) if type(value) in (int, float) and value >= 0 and value % 1 == 0 else None
