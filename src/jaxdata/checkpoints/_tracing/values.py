"""The nested values that torch modules take and return."""

import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxdata._tensors.dtypes import DTYPES
from jaxdata._tensors.given import is_tensor, lazy_tree
from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._tracing.trace import Plain
from jaxdata.errors import DataError, warn


def is_dense(value: Any) -> bool:
    """Whether it is a torch tensor that NumPy can hold."""
    return (
        is_tensor(value)
        and value.layout == sys.modules["torch"].strided
        and not (value.is_nested or value.is_meta)
        and str(value.dtype).removeprefix("torch.") in DTYPES
    )


def to_torch(array: np.ndarray) -> Any:
    """A copy. It goes as bytes, since torch does not know NumPy's bfloat16 or float8."""
    torch = sys.modules["torch"]
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    tensor.view(-1).view(torch.uint8).numpy().view(array.dtype)[:] = array.ravel()
    return tensor


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in nested containers, in order, by dotted keys."""
    if (children := _children(value)) is None:
        yield key, value
    else:
        for name, child in children.items():
            yield from leaves(child, f"{key}.{name}" if key else str(name))


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def copied_for_torch(inputs: Any, root: Any, *, move: bool) -> Any:
    """Inputs that the call is free to change. Arrays become tensors on the module's device.

    With `move`, torch's tensors go to that device too.
    """
    device = next((each.device for each in root.parameters()), "cpu")
    replacements = {id(each): each for each in root.modules()}
    for _, leaf in leaves(inputs):
        if is_tensor(leaf):
            replacements[id(leaf)] = leaf.detach().to(device if move else leaf.device, copy=True)
        elif not np.isscalar(leaf) and isinstance(array := lazy_tree(leaf), Lazy):
            replacements[id(leaf)] = to_torch(array.read()).to(device)
    try:
        return copy.deepcopy(inputs, replacements)
    except (TypeError, RuntimeError) as error:
        raise DataError(
            f"An input cannot be copied, and the call might change it: {error!s:.200}. Give "
            "tensors and plain values, and make any cache under torch.no_grad()."
        ) from error


def as_numpy(value: Any, key: str) -> Any:
    """An input as a trace holds it: tuples, lists and dicts of NumPy arrays and plain values."""
    if is_dense(value):
        return lazy_tree(value).read_in_order()
    if isinstance(value := plain(value), Plain):
        return value
    children = _children(value)
    if children is None or not all(isinstance(name, Plain) for name in children):
        warn(
            f"A trace cannot hold the input {key!r} ({type(value).__name__}), and has None in its "
            "place. Give compare and suggest the Flax model's inputs yourself."
        )
        return None
    items = {name: as_numpy(child, f"{key}.{name}") for name, child in children.items()}
    if isinstance(value, tuple):
        return tuple(items.values())
    return list(items.values()) if isinstance(value, list) else items


def plain(value: Any) -> Any:
    """Python's own number in place of NumPy's."""
    return value.item() if isinstance(value, np.generic) else value
