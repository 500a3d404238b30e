"""Chooses steps and layers. If a choice is missing, the error lists what the run has."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxdata.errors import DataError, checked_globs, whole_number

Steps: TypeAlias = int | Iterable[int] | None
Layers: TypeAlias = str | Iterable[str] | None

KINDS = ("weights", "activations", "gradients", "gradients_mini")
_CALL = re.compile(r"#[0-9]+$")
_MATRIX_NAME = re.compile(r"\.(kernel|weight|embedding)$")


class Key(NamedTuple):
    step: int
    gradient_step: int | None


@dataclasses.dataclass(frozen=True)
class TensorChoice:
    """Which of a run's tensors are wanted."""

    kind: str
    steps: list[int] | None
    gradient_steps: list[int] | None
    globs: list[str]
    stacked: list[str]
    earlier_globs: tuple[list[str], ...] = ()
    """The globs of earlier choices. A layer must also match a glob in each of these lists."""

    @classmethod
    def of(
        cls, kind: str, steps: Steps, gradient_steps: Steps, globs: list[str], stacked: list[str]
    ) -> "TensorChoice":
        """Makes a choice. Iterators are turned into lists, since a choice is used repeatedly."""
        both = [None if each is None else as_list(each) for each in (steps, gradient_steps)]
        return cls(kind, both[0], both[1], globs, stacked)


def choose_keys(
    run: str,
    kind: str,
    keys_at: Callable[[set[int] | None], Collection[Key]],
    steps: Steps,
    gradient_steps: Steps = None,
) -> list[Key]:
    """Returns the chosen keys in order. `keys_at` gets the wanted steps, or None for all."""
    asked = chosen_steps("steps", steps)
    found = sorted(key for key in keys_at(asked or None) if not asked or key.step in asked)
    missing = sorted(asked - {key.step for key in found})
    if missing or not found:
        if not (present := sorted({key.step for key in keys_at(None)})):
            raise DataError(f"{run} has no {kind} at any step. Check the root and kind.")
        raise DataError(
            f"{run} has no {kind} at step {listed(missing)}. Choose among: {listed(present)}."
        )
    if kind == "gradients_mini":
        found = [k for at, k in enumerate(found) if at < 2 or found[at - 2].step != k.step]
    if not (wanted := chosen_steps("gradient_steps", gradient_steps)):
        return found
    if not kind.startswith("gradients"):
        raise DataError(f"{kind} have no gradient steps. Leave out gradient_steps.")
    present = sorted({key.gradient_step or 0 for key in found})
    if missing := sorted(wanted - set(present)):
        raise DataError(
            f"{run} has no {kind} of gradient step {listed(missing)} at these steps. Choose "
            f"among: {listed(present)}."
        )
    found = [key for key in found if key.gradient_step in wanted]
    if emptied := sorted(asked - {key.step for key in found}):
        raise DataError(
            f"{run} has none of these gradient steps at step {listed(emptied)}. Leave that out of "
            f"steps, or choose among: {listed(present)}."
        )
    return found


def chosen_steps(name: str, steps: Any) -> set[int]:
    """Returns the steps as a set. None stands for all steps, and gives an empty set."""
    if steps is None:
        return set()
    if not (chosen := {whole_number(f"Each of {name}", each, 0) for each in as_list(steps)}):
        raise DataError(f"{name} is empty. Give at least one, or None for all.")
    return chosen


def as_globs(layers: Any, argument: str = "layers") -> list[str]:
    if not (globs := ["*"] if layers is None else list(checked_globs(argument, layers))):
        raise DataError(f"{argument} is empty. Give a glob of names, such as '*.layers.0.*'.")
    return globs


def matches_whole(name: str, glob: str) -> bool:
    return name == glob or fnmatch.fnmatchcase(name, glob)


def matches(kind: str, name: str, glob: str) -> bool:
    """Lets one glob choose a layer's weights, its gradients and its activations.

    >>> matches("weights", "layers.0.mlp.kernel", "layers.?")
    True
    >>> [matches("activations", name, "*.mlp.kernel") for name in ("a.mlp", "a.mlp#2", "a.mlp.up")]
    [True, True, False]
    """
    parts = _CALL.sub("", name).split(".")
    if kind == "activations":
        names, glob = [name, ".".join(parts)], _MATRIX_NAME.sub("", glob)
    else:
        names = [name, *(".".join(parts[: end + 1]) for end in range(len(parts)))]
    return any(matches_whole(each, glob) for each in names)


def check_globs(
    names: Collection[str], globs: list[str], path: str, match: Callable[[str, str], bool]
) -> None:
    for glob in globs:
        if not any(match(name, glob) for name in names):
            raise DataError(
                f"{path} has no layer that matches {glob!r}. It has: {listed(names, 6)}. Give a "
                "glob of whole names, such as '*.layers.0.*'."
            )


def plain(value: Any) -> Any:
    """Converts NumPy and JAX values, such as the steps in a batch, to Python's own."""
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def as_list(given: Any) -> list[Any]:
    """Makes a list of one value or of several."""
    several = isinstance(given := plain(given), Iterable) and not isinstance(given, str | bytes)
    return list(map(plain, given)) if several else [given]


def listed(items: Iterable[object], most: int = 300) -> str:
    texts = list(map(str, items))
    return ", ".join(texts[:most]) + f" and {len(texts) - most:,} more" * (len(texts) > most)
