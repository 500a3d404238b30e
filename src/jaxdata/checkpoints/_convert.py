"""Streams a checkpoint into an Orbax folder."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxdata._files.access import access_with
from jaxdata._files.paths import PathLike, as_path
from jaxdata._tensors.dtypes import float_dtype, is_float
from jaxdata._tensors.formats import FILE_SUFFIXES
from jaxdata._tensors.lazy import Lazy
from jaxdata._tensors.orbax.writer import write_orbax
from jaxdata._tensors.views import cast
from jaxdata._util.progress import Progress
from jaxdata.checkpoints import _names
from jaxdata.checkpoints._layouts import Rule
from jaxdata.checkpoints._match import Conventions, match
from jaxdata.checkpoints._names import Rename
from jaxdata.checkpoints._read import Checkpoint, opened
from jaxdata.checkpoints._write import refuse_to_overwrite_source
from jaxdata.errors import DataError


@dataclasses.dataclass(frozen=True)
class Step:
    """What becomes of one tensor. One that is left out has no `target` and no `tensor`."""

    source: str
    target: str | None
    transform: str
    tensor: Lazy | None = None


def plan(
    source: PathLike | Checkpoint,
    *,
    like: Any = None,
    rename: Rename | None = None,
    layouts: Mapping[str, str | Rule] | None = None,
    ignore: Sequence[str] = (),
    dtype: DTypeLike | None = None,
) -> list[Step]:
    """What `convert` would do with the same arguments. It raises the same errors of matching."""
    checkpoint, conventions = opened(source), Conventions(rename, layouts, ignore)
    twins: dict[str, str] = {}
    if like is None:
        steps = _as_they_are(checkpoint, conventions.over(None))
    else:
        from jaxdata.checkpoints._target import target_of

        target = target_of(like)
        matched = match(checkpoint, target, conventions)
        steps, twins = [], matched.twins
        for name, link in matched.links.items():
            tensor = link.tensor(checkpoint, tuple(target.leaves[name].value.shape))
            steps.append(Step(link.source, name, link.layout.describe(), tensor))
            if link.plus:
                twins = twins | {link.plus: ""}
    if dtype is not None:
        steps = [_cast(step, float_dtype(dtype)) for step in steps]
    order = {name: place for place, name in enumerate(checkpoint)}
    for name in order.keys() - {step.source for step in steps}:
        why = {None: "left out", "": "added to another"}.get(twins.get(name))
        steps.append(Step(name, None, why or f"tied to {twins[name]}"))
    return sorted(steps, key=lambda step: order[step.source])


def convert(
    source: PathLike | Checkpoint,
    destination: PathLike,
    *,
    like: Any = None,
    rename: Rename | None = None,
    layouts: Mapping[str, str | Rule] | None = None,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    ignore: Sequence[str] = (),
    key: str | None = None,
    verify: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> None:
    """Writes a stock Orbax checkpoint, a dict nested at the dots, in little memory.

    Args:
        source: What `read` takes or returns.
        destination: A new folder. It appears whole, or not at all.
        like: An NNX module, abstract or real, or `(Linen module, *example inputs)`. Names and
            layouts become that model's. Without it, they stay.
        rename: From torch's module paths to the model's: a function, or (pattern, replacement)
            pairs that are applied in order.
        layouts: Rules by a glob of layers, where a layer's type would mislead: `"conv1d"` for
            GPT-2's Conv1D, or a rule as for `register`.
        dtype: Casts floats, and nothing else.
        overwrite: Replaces an Orbax checkpoint at `destination`.
        ignore: Globs of tensors to leave out.
        key: As for `read`.
        verify: Reads everything back and compares it, before the result appears.
        storage_options: For fsspec, where a path is a URL.
        progress: Is called with the bytes done and the total.
    """
    checkpoint = opened(source, key=key, storage_options=storage_options)
    refuse_to_overwrite_source(checkpoint, path := as_path(destination))
    if path.endswith(FILE_SUFFIXES):
        raise DataError(f"convert writes an Orbax folder. For a file such as {path}, use export.")
    steps = plan(checkpoint, like=like, rename=rename, layouts=layouts, ignore=ignore, dtype=dtype)
    tensors = {step.target: step.tensor for step in steps if step.target and step.tensor}
    notes = {"layout": checkpoint.layout if like is None else "flax", "config": None}
    with contextlib.suppress(DataError):  # A config.json that is not a model's is of no concern.
        config = checkpoint.config or {}
        notes["config"] = config if "model_type" in config else None  # type: ignore[assignment]
    access = access_with(storage_options)
    write_orbax(tensors, path, notes, overwrite, access, verify=verify, progress=progress)


def _as_they_are(checkpoint: Checkpoint, conventions: Conventions) -> list[Step]:
    if conventions.layouts:
        raise DataError("layouts needs a model to apply to. Give one as like.")
    rename = _names.renamer(conventions.rename)
    names = _names.unique(
        (name, _names.renamed(short, rename))
        for name, short in _names.without_wrappers(checkpoint).items()
        if not _names.matches(short, conventions.ignore)
    )
    return [Step(name, new, "", checkpoint.tensors[name]) for new, name in names.items()]


def _cast(step: Step, dtype: np.dtype) -> Step:
    if step.tensor is None or not is_float(step.tensor.dtype) or step.tensor.dtype == dtype:
        return step
    transform = ", ".join(filter(None, (step.transform, f"cast to {dtype}")))
    return Step(step.source, step.target, transform, cast(step.tensor, dtype, step.source))
