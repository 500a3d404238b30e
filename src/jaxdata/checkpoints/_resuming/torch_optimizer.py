"""The state dict of a torch optimizer: its groups, its parameters' states, and its kind."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import Lazy, Shape
from jaxdata._util.parsing import Unsupported, expect, parsing, validated
from jaxdata._util.threads import map_waiting
from jaxdata.checkpoints._resuming.saved_run import SavedTraining, as_count, number
from jaxdata.errors import DataError

ADAM, MOMENTUM, PLAIN = "Adam", "SGD with momentum", "SGD without momentum"
_START_ANEW = "Restore only the weights, and start a new optimizer."
_KIND = "a checkpoint with a torch optimizer"


@dataclasses.dataclass(frozen=True, eq=False)
class TorchParameter:
    name: str | None
    """Its name, if the file has one."""
    group: int
    settings: dict[str, Any]
    """The settings of its group."""
    state: dict[str, Any]
    """Empty if torch never stepped it."""

    @property
    def moments(self) -> dict[str, Lazy]:
        return {key: each for key, each in self.state.items() if key != "step"}

    @property
    def shape(self) -> Shape | None:
        return next((each.shape for each in self.moments.values()), None)


@dataclasses.dataclass(frozen=True)
class TorchOptimizer:
    path: str
    groups: list[dict[str, Any]]
    """The settings of each parameter group."""
    parameters: list[TorchParameter]
    """In the optimizer's order."""

    @functools.cached_property
    def kind(self) -> str:
        """Which optimizer it is. Raises for any that Optax cannot continue exactly."""
        with parsing(self.path, _KIND):
            return _kind(self.groups, self.parameters)


def chosen_optimizer(run: SavedTraining, key: str | None) -> TorchOptimizer:
    keys = ", ".join(map(repr, run.optimizers))
    if not run.optimizers:
        raise DataError(
            f"{run.path} holds no optimizer. Give a checkpoint that has optimizer.state_dict() in "
            "it, or a Trainer's checkpoint folder, which has optimizer.pt."
        )
    if key not in run.optimizers and (key is not None or len(run.optimizers) > 1):
        raise DataError(f"{run.path} has optimizers at {keys}. Choose one with optimizer_key.")
    saved = next(iter(run.optimizers.values())) if key is None else run.optimizers[key]
    if _is_pickled_whole(saved):
        raise DataError(
            f"{run.path} holds an optimizer that was pickled whole. Load it where torch is, and "
            "save its state_dict() instead."
        )
    return torch_optimizer(saved, run.path)


def _is_pickled_whole(saved: dict[str, Any]) -> bool:
    """Whether the optimizer object was saved, so that only its settings can be read."""
    return "defaults" in saved and "param_groups" in saved


def torch_optimizer(saved: dict[str, Any], path: str) -> TorchOptimizer:
    with parsing(path, _KIND):
        saved = saved if "param_groups" in saved else _unflattened(saved)
        groups = saved["param_groups"]
        if isinstance(groups, dict):  # torch.distributed.checkpoint stores a list item by item.
            groups = [each for _, each in sorted(validated(groups, dict[int, Any]).items())]
        groups = validated(groups, list[dict[str, Any]])
        all_settings, parameters = list(map(_settings, groups)), []
        if _is_pickled_whole(saved):
            return TorchOptimizer(path, all_settings, [])
        # torch.distributed.checkpoint turns the parameters' numbers into text.
        stored = validated(saved.get("state", {}), dict[Any, Any])
        states = {str(key): state for key, state in stored.items()}
        for at, (group, settings) in enumerate(zip(groups, all_settings, strict=True)):
            keys = validated(group.get("params"), list[int | str])
            given = [key if isinstance(key, str) else None for key in keys]
            names = validated(group.get("param_names", given), list[str | None])
            expect(len(names) == len(keys), "a group has more or fewer names than parameters")
            for key, own, name in zip(keys, given, names, strict=True):
                state = validated(states.get(str(key), {}), dict[str, Any])
                state = {field: each for field, each in state.items() if each is not None}
                parameters.append(TorchParameter(own or name, at, settings, state))
    return TorchOptimizer(path, all_settings, parameters)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """A learning rate and betas may be tensors."""
    return {
        key: tuple(map(number, value)) if isinstance(value, tuple) else number(value)
        for key, value in group.items()
        if key not in ("params", "param_names")
    }


def _unflattened(saved: dict[str, Any]) -> dict[str, Any]:
    """Undoes `flatten_optimizer_state_dict`. Parameters with equal settings become a group."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        part, _, rest = str(key).partition(".")
        name, _, field = rest.rpartition(".")
        parts.setdefault(part, {}).setdefault(name, {})[field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, group in parts["param_groups"].items():
        settings = _settings(group)
        groups.setdefault(repr(settings), settings | {"params": []})["params"].append(name)
    return {"state": parts["state"], "param_groups": list(groups.values())}


def _kind(groups: list[dict[str, Any]], parameters: list[TorchParameter]) -> str:
    states = [each.state for each in parameters if each.state]
    fields = {field for state in states for field in state}
    if "state1" in fields:
        raise Unsupported("the 8-bit or paged optimizer of bitsandbytes", _START_ANEW)
    if any(group.get("amsgrad") for group in groups):
        raise Unsupported(
            "the state of AMSGrad",
            "optax.amsgrad takes its maximum after the bias correction and torch before it, so "
            f"the next steps would differ. {_START_ANEW}",
        )
    # RAdam has the same state as Adam, and Muon the same as SGD. Only their settings tell.
    if all("amsgrad" in group and "betas" in group for group in groups):
        kind, expected = ADAM, {"step", "exp_avg", "exp_avg_sq"}
    elif all("dampening" in group and "momentum" in group for group in groups):
        has_momentum = any(group["momentum"] for group in groups)
        kind, expected = (MOMENTUM if has_momentum else PLAIN), {"momentum_buffer"}
    else:
        kind, expected = "", set()
    if not kind or any(state.keys() != expected for state in states):
        held = ", ".join(sorted(fields))[:200] or "nothing"
        other = f"an optimizer other than torch's Adam, AdamW and SGD (its state has {held})"
        raise Unsupported(other, _START_ANEW)
    if kind == MOMENTUM and any(group["dampening"] for group in groups):
        raise Unsupported("SGD with dampening", f"optax.sgd has none. {_START_ANEW}")
    for parameter in parameters:
        for moment in parameter.moments.values():
            if not (
                isinstance(moment, Lazy) and is_float(moment.dtype) and moment.dtype.itemsize > 1
            ):
                raise Unsupported("8-bit, sparse, complex or distributed moments", _START_ANEW)
            expect(moment.shape == parameter.shape, "a parameter's moments differ in shape")
    return kind


def steps_of(parameters: Iterable[TorchParameter], is_remote: bool) -> list[int | None]:
    stored = [each.state.get("step") for each in parameters]
    return list(map_waiting(as_count, stored, remote=is_remote))
