"""A record of one call of a torch module, and the file that holds it.

The file is safetensors. It has each distinct tensor once, and a JSON index in its metadata says
where each belongs.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias, TypedDict

import numpy as np

from jaxdata._files.access import access_with
from jaxdata._files.decoding import parse_json
from jaxdata._files.destinations import new_file
from jaxdata._files.file import File
from jaxdata._files.find import find_file
from jaxdata._files.paths import PathLike, as_path
from jaxdata._tensors import safetensors
from jaxdata._tensors.lazy import InMemory, Lazy, same_bits
from jaxdata._util.parsing import Damaged, check_version, expect, parsing, validated
from jaxdata.errors import DataError

FORMAT = "jaxdata.trace"
VERSION = 1

Plain: TypeAlias = bool | int | float | str | None


@dataclasses.dataclass(frozen=True)
class ModuleCall:
    """One call of one module.

    Attributes:
        path: As in `named_modules()`, so `""` for the root. A shared module has its first path.
        kind: The name of its class, such as `Linear`.
        settings: `training`, and its other public attributes that are numbers, short strings or
            tuples of numbers, such as `eps` and `stride`.
        inputs: The tensors in the arguments as they were before the call, by dotted keys such as
            `0`, `1.0` and `attention_mask`.
        outputs: The tensors in the result, likewise. A lone tensor has the key `""`.
    """

    path: str
    kind: str
    settings: dict[str, Any]
    inputs: dict[str, Lazy]
    outputs: dict[str, Lazy]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """A record of one call of a torch module: its weights, its inputs and its activations.

    Attributes:
        tensors: The state dict before the call. Each tensor has `shape`, `dtype` and `read()`.
        args: The positional inputs, with NumPy arrays in place of tensors.
        kwargs: The keyword inputs, with NumPy arrays in place of tensors.
        calls: Each call of a module, in the order in which they began, so the first is the whole
            model's. Each has the module's `path`, `kind` (its class name) and `settings`, and dicts
            of its `inputs` and `outputs`. Activations with equal values are one object.
        path: The file that it was loaded from, or `The trace` if there is none.
    """

    tensors: dict[str, Lazy]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    calls: list[ModuleCall]
    path: str = "The trace"

    @property
    def state_dict(self) -> Mapping[str, np.ndarray]:
        """The weights as NumPy arrays, each read when it is asked for."""
        return _TraceWeights(self.tensors)

    @property
    def nbytes(self) -> int:
        """The bytes of the weights and activations, with each distinct one counted once."""
        tensors = list(self.tensors.values())
        for call in self.calls:
            tensors += [*call.inputs.values(), *call.outputs.values()]
        return sum({each.identity: each.nbytes for each in tensors}.values())

    def __repr__(self) -> str:
        counts = f"{len(self.calls):,} calls, {len(self.tensors):,} weights, {self.nbytes:,} bytes"
        return f"Trace({self.calls[0].kind}, {counts})"

    def save(
        self,
        path: PathLike,
        *,
        overwrite: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Writes the trace to one safetensors file, which `load_trace` reads.

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that is already there.
            storage_options: Options for fsspec, if a path is a URL.
        """
        stored: dict[str, Lazy] = {}
        names: dict[Hashable, str] = {}

        def name_of(tensor: Lazy, name: str = "") -> str:
            name = names.setdefault(tensor.identity, name or f"activations.{len(names)}")
            stored.setdefault(name, tensor)
            return name

        def name_of_input(array: np.ndarray) -> str:
            given, recorded = InMemory(array), self.calls[0].inputs.values()
            return name_of(next((each for each in recorded if same_bits(each, given)), given))

        index: _TraceIndex = {
            "weights": {key: name_of(each, f"weights.{key}") for key, each in self.tensors.items()},
            "calls": [
                {
                    "path": call.path,
                    "kind": call.kind,
                    "settings": call.settings,
                    "inputs": {key: name_of(each) for key, each in call.inputs.items()},
                    "outputs": {key: name_of(each) for key, each in call.outputs.items()},
                }
                for call in self.calls
            ],
            "args": [_encoded(each, name_of_input) for each in self.args],
            "kwargs": {key: _encoded(each, name_of_input) for key, each in self.kwargs.items()},
        }
        notes = {"content": FORMAT, "version": str(VERSION), "index": json.dumps(index)}
        access = access_with(storage_options)
        with new_file(as_path(path), overwrite=overwrite, access=access) as stream:
            safetensors.write(stored, stream, notes)


class _TraceWeights(Mapping[str, np.ndarray]):
    def __init__(self, tensors: dict[str, Lazy]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensors[name].read_in_order()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<state dict of {len(self):,} tensors>"


class _IndexedCall(TypedDict):
    path: str
    kind: str
    settings: dict[str, Plain | tuple[bool | int | float, ...]]
    inputs: dict[str, str]
    outputs: dict[str, str]


class _TraceIndex(TypedDict):
    """Tensors appear as their names in the file."""

    weights: dict[str, str]
    calls: list[_IndexedCall]
    args: list[Any]
    kwargs: dict[str, Any]


def is_trace(file: File) -> bool:
    """Whether `Trace.save` wrote this file."""
    return f'"content": "{FORMAT}"'.encode() in file.head(128)


def load_trace(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> Trace:
    """Opens a saved trace. It does not need torch.

    Args:
        path: A file that `Trace.save` wrote.
        storage_options: Options for fsspec, if a path is a URL.

    Returns:
        The trace. Its weights and activations are read only when they are used.
    """
    if (file := find_file(as_path(path), access_with(storage_options))) is None:
        raise DataError(f"{path} does not exist, or is no file. Give one that Trace.save wrote.")
    stored, notes = safetensors.read_with_notes(file, "a trace")
    if notes.get("content") != FORMAT:
        raise DataError(
            f"{file.path} holds tensors, but is not a trace. Make one with "
            "checkpoints.record(module, *inputs).save(path)."
        )
    check_version(file.path, notes.get("version"), str(VERSION))

    def tensor(name: str) -> Lazy:
        expect(name in stored, f"it lacks the tensor {name!r}")
        return stored[name]

    def tensors(names: dict[str, str]) -> dict[str, Lazy]:
        return {key: tensor(name) for key, name in names.items()}

    @functools.cache  # Or a small file could fill the memory by naming one tensor many times.
    def array(name: str) -> np.ndarray:
        return tensor(name).read_in_order()

    with parsing(file.path, "a trace"):
        index: _TraceIndex = parse_json(validated(notes.get("index"), str), _TraceIndex)
        calls = [
            ModuleCall(
                c["path"], c["kind"], c["settings"], tensors(c["inputs"]), tensors(c["outputs"])
            )
            for c in index["calls"]
        ]
        expect(calls and calls[0].path == "", "it has no call of the whole model")
        args = tuple(_decoded(each, array) for each in index["args"])
        kwargs = {key: _decoded(each, array) for key, each in index["kwargs"].items()}
        return Trace(tensors(index["weights"]), args, kwargs, calls, file.path)


def _encoded(value: Any, name_of: Callable[[np.ndarray], str]) -> Any:
    """An input as JSON, which by itself has no arrays, no tuples and no keys but strings."""
    match value:
        case np.ndarray():
            return {"tensor": name_of(value)}
        case list():
            return [_encoded(each, name_of) for each in value]
        case tuple():
            return {"tuple": _encoded(list(value), name_of)}
        case dict():
            return {"dict": [[key, _encoded(each, name_of)] for key, each in value.items()]}
    return value


def _decoded(value: Any, array: Callable[[str], np.ndarray]) -> Any:
    match value:
        case {"tensor": str(name)}:
            return array(name)
        case list():
            return [_decoded(each, array) for each in value]
        case {"tuple": list(items)}:
            return tuple(_decoded(items, array))
        case {"dict": pairs}:
            return {k: _decoded(v, array) for k, v in validated(pairs, list[tuple[Plain, Any]])}
        case dict():
            raise Damaged("an input is of no known kind")
    return value
