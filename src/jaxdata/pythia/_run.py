"""Which files of a training run there are: `models/{size}/checkpoint_{step}/...`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxdata._files.access import access_with
from jaxdata._files.paths import PathLike, natural_order
from jaxdata._files.trees import open_tree
from jaxdata._util.threads import map_waiting
from jaxdata.errors import DataError, whole_number

Steps: TypeAlias = int | Iterable[int] | None

METRICS_ROOT = "rdiehlmartinez/pythia-training-metrics"
EVALS_ROOT = "rdiehlmartinez/pythia-training-evals"
KINDS = ("weights", "activations", "gradients", "gradients_mini")
_STEP = re.compile(r"checkpoint_([0-9]{1,18})")
_GRADIENTS = re.compile(r"checkpoint_gradients_(mini_)?([0-9]{1,18})\.pickle")


class Key(NamedTuple):
    step: int
    gradient_step: int | None


class RunFolder:
    """Only lists folders, and only those of the steps that are asked for."""

    def __init__(
        self,
        root: PathLike,
        size: str,
        revision: str | None,
        storage_options: Mapping[str, Any] | None,
        *,
        cache_bytes: int = 0,
        download: bool = False,
    ) -> None:
        access = access_with(
            storage_options, cache_bytes=whole_number("cache_bytes", cache_bytes, 0)
        )
        self.tree = open_tree(root, revision, access, download=download)
        # The root may also be the `models` folder itself.
        parent = "models/" if (sizes := self.tree.names("models")) else ""
        sizes = sizes or self.tree.names("")
        if not isinstance(size, str) or size not in sizes:
            listed = ", ".join(natural_order(each for each in sizes if each[:1] != "."))
            raise DataError(
                f"{self.tree.name} has no size {size!r}. "
                + (f"Choose among: {listed}." if parent else "Give the folder that holds models/.")
            )
        self.name = f"{self.tree.name}/{parent}{size}"
        matches = filter(None, map(_STEP.fullmatch, self.tree.names(parent + size)))
        self._folders = dict(
            sorted((int(each[1]), f"{parent}{size}/{each[0]}") for each in matches)
        )

    def paths(self, kind: str, steps: Steps, gradient_steps: Steps = None) -> dict[Key, str]:
        """In the order of the records."""
        wanted = _chosen("steps", steps)
        found = self._paths(kind, self._folders.keys() & wanted if wanted else self._folders)
        if not found or wanted - {key.step for key in found}:
            missing = sorted(wanted - {key.step for key in found})
            present = sorted({key.step for key in self._paths(kind, self._folders)})
            if not present:
                raise DataError(f"{self.name} has no {kind} at any step. Check the root and kind.")
            raise DataError(
                f"{self.name} has no {kind} at step {listed(missing)}. Choose among: "
                f"{listed(present)}."
            )
        asked = wanted
        if wanted := _chosen("gradient_steps", gradient_steps):
            if not kind.startswith("gradients"):
                raise DataError(f"{kind} have no gradient steps. Leave out gradient_steps.")
            present = sorted({key.gradient_step or 0 for key in found})
            if missing := sorted(wanted - set(present)):
                raise DataError(
                    f"{self.name} has no {kind} of gradient step {listed(missing)} at these "
                    f"steps. Choose among: {listed(present)}."
                )
            found = {key: path for key, path in found.items() if key.gradient_step in wanted}
            if emptied := sorted(asked - {key.step for key in found}):
                raise DataError(
                    f"{self.name} has none of these gradient steps at step {listed(emptied)}. "
                    f"Leave that out of steps, or choose among: {listed(present)}."
                )
        return found

    def _paths(self, kind: str, steps: Iterable[int]) -> dict[Key, str]:
        folders = {step: self._folders[step] for step in sorted(steps)}
        listings = map_waiting(self.tree.names, list(folders.values()), remote=self.tree.is_remote)
        return {
            Key(step, gradient_step): f"{folder}/{name}"
            for (step, folder), names in zip(folders.items(), listings, strict=True)
            for gradient_step, name in _of_kind(kind, names)
        }


def _of_kind(kind: str, names: list[str]) -> list[tuple[int | None, str]]:
    if not kind.startswith("gradients"):
        name = "evals.json" if kind == "evals" else f"checkpoint_{kind}.pickle"
        return [(None, name)] if name in names else []
    matches = list(filter(None, map(_GRADIENTS.fullmatch, names)))
    found = {int(each[2]): each[0] for each in matches if not each[1]}
    if kind == "gradients_mini":
        found |= {int(each[2]): each[0] for each in matches if each[1]}
    return [
        (step, found[step]) for step in sorted(found)[: 2 if kind == "gradients_mini" else None]
    ]


def _chosen(name: str, steps: Any) -> set[int]:
    if steps is None:
        return set()
    if not (chosen := {whole_number(f"Each of {name}", each, 0) for each in as_list(steps)}):
        raise DataError(f"{name} is empty. Give at least one, or None for all.")
    return chosen


def plain(value: Any) -> Any:
    """Python's own values for those of NumPy and JAX, such as the steps in a batch."""
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def as_list(given: Any) -> list[Any]:
    """Of one value or of several."""
    several = isinstance(given := plain(given), Iterable) and not isinstance(given, str | bytes)
    return list(map(plain, given)) if several else [given]


def listed(items: Iterable[object], most: int = 300) -> str:
    texts = list(map(str, items))
    return ", ".join(texts[:most]) + f" and {len(texts) - most:,} more" * (len(texts) > most)
