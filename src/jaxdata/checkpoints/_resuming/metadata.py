"""What a checkpoint holds beside its tensors."""

from collections.abc import Mapping
from typing import Any

from jaxdata._files.access import is_url
from jaxdata._files.paths import PathLike
from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._resuming.saved_run import is_optimizer, number, open_run
from jaxdata.checkpoints._resuming.steps import recorded_step
from jaxdata.checkpoints._resuming.torch_optimizer import steps_of, torch_optimizer

_DROPPED = object()


def metadata(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Reads everything in a checkpoint except its tensors. No code in the files is ever run.

    The result always has the keys `step`, `epoch`, `learning_rate` (of the first group),
    `param_groups` (without their parameters), `scheduler` (its state dict, or a list of several)
    and `arguments`. Each is None if the checkpoint lacks it. All other values keep their own keys.

    Args:
        path: A torch or Lightning file, a Trainer's checkpoint folder, or a
            `torch.distributed.checkpoint` folder.
        storage_options: Options for fsspec, if a path is a URL.

    Returns:
        A dict of plain values.
    """
    run = open_run(path, storage_options)
    optimizers = [torch_optimizer(each, run.path) for each in run.optimizers.values()]
    groups = [group for each in optimizers for group in each.groups]
    step = next(iter(run.steps.values()), None)
    if step is None:
        parameters = (parameter for each in optimizers for parameter in each.parameters)
        counted = [each for each in steps_of(parameters, is_url(run.path)) if each is not None]
        step = max(counted) if counted else recorded_step(run)[0]
    known = {
        "step": step,
        "epoch": run.value("epoch"),
        "learning_rate": groups[0].get("lr") if groups else None,
        "param_groups": groups or None,
        "scheduler": run.schedulers[0] if len(run.schedulers) == 1 else run.schedulers or None,
        "arguments": run.tree.get(run.arguments_key),
    }
    others = _without_tensors(run.tree)
    result = dict.fromkeys(known) | ({} if others is _DROPPED else others)
    for key, value in known.items():
        if value is not None and (value := _without_tensors(value)) is not _DROPPED:
            result[key] = value
    return result


def _without_tensors(value: Any) -> Any:
    """Scalars become numbers, except in a state dict. What held only tensors is dropped."""
    if isinstance(value, Lazy):
        return _DROPPED if value.shape else number(value)
    if not isinstance(value, dict | list | tuple) or not value:
        return value
    items = value if isinstance(value, dict) else dict(enumerate(value))
    shapes = [each.shape for each in items.values() if isinstance(each, Lazy)]
    if (len(shapes) == len(items) and any(shapes)) or "_modules" in items or is_optimizer(value):
        return _DROPPED
    kept = {k: new for k, each in items.items() if (new := _without_tensors(each)) is not _DROPPED}
    if not kept:
        return _DROPPED
    return kept if isinstance(value, dict) else type(value)(kept.values())
