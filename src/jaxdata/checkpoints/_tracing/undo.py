"""Puts a torch module back as it was, whatever a call did to it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata._tensors.given import lazy_tree
from jaxdata._tensors.lazy import Lazy, box_shape, raw_bytes, tiles
from jaxdata.checkpoints._tracing.copies import Copies
from jaxdata.checkpoints._tracing.values import is_dense, to_torch


@contextlib.contextmanager
def undoing_changes(root: Any, copies: Copies) -> Iterator[None]:
    """Restores attributes, hooks, parameters, buffers and torch's random state afterwards."""
    torch = sys.modules["torch"]
    # torch keeps hooks, children, parameters and buffers in dicts among the attributes.
    owned = [each for module in root.modules() for each in (vars(module), *vars(module).values())]
    tensors = list(filter(is_dense, (*root.parameters(), *root.buffers(), *owned)))
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([]))
        for device in {each.device for each in tensors if not each.is_cpu}:
            undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for tensor in tensors:
            before = copies.of_weight(lazy_tree(tensor.data))
            undo.callback(_restore_values, tensor, tensor.data, before)
        for each in owned:
            if isinstance(each, dict | list | set):
                undo.callback(_refill, each, dict(each) if isinstance(each, dict) else list(each))
        yield


def _refill(container: Any, content: Any) -> None:
    if list(map(id, _members(container))) != list(map(id, _members(content))):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(content)


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore_values(tensor: Any, data: Any, before: Lazy) -> None:
    """Writes only what changed, and through `.data`, so that a pending backward pass still runs."""
    now = lazy_tree(data)
    if lazy_tree(tensor).identity != now.identity:
        tensor.data = data
    for box in tiles(before.shape, box_shape(before)):
        values = before.read(box)
        if not np.array_equal(raw_bytes(values), raw_bytes(now.read(box))):
            with sys.modules["torch"].inference_mode(data.is_inference()):
                data[box] = to_torch(values).to(data.device)
