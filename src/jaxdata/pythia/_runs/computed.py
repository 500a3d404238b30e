"""Runs whose tensors come from a Flax model that each checkpoint is restored into."""

import functools
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from flax import linen

from jaxdata import checkpoints
from jaxdata._tensors.lazy import Box, Lazy
from jaxdata.errors import DataError
from jaxdata.pythia._recording.probe import Probe
from jaxdata.pythia._runs.choosing import Key
from jaxdata.pythia._runs.saved import CheckpointRun
from jaxdata.pythia._runs.store import RunStore, StepTensors

_KEPT_BYTES = 1 << 28


class ComputedRun(RunStore):
    """Every kind has the model's names and layouts. Only a few steps are in memory at a time."""

    is_computed = True

    def __init__(
        self,
        saved: CheckpointRun,
        like: Any,
        probe: Probe,
        gradient_batches: list[Any],
        options: Mapping[str, Any],
    ) -> None:
        self.name, self.title = saved.name, saved.title
        self.kinds = ["weights", *probe.kinds]
        if isinstance(like, linen.Module):
            if probe.batch is None or probe.loss or isinstance(probe.batch, Mapping):
                raise DataError("Give a Linen model with its example inputs: (module, *inputs).")
            like = (like, *(probe.batch if isinstance(probe.batch, tuple) else [probe.batch]))
        self._saved, self._like, self._options = saved, like, options
        self._probe, self._gradient_batches = probe, gradient_batches
        self._model: tuple[int, Any] | None = None
        self._kept: dict[tuple[str, Key], dict[str, np.ndarray]] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> Any:
        raise DataError(
            f"{self.name} is computed by a model, which cannot be sent to another process. Store "
            "the run with convert, or load it without worker processes."
        )

    def _keys_at(self, kind: str, steps: set[int] | None) -> Collection[Key]:
        keys = self._saved._keys_at("weights", steps)
        if not kind.startswith("gradients"):
            return keys
        return [Key(key.step, n) for key in keys for n in range(len(self._gradient_batches))]

    def open(self, kind: str, key: Key) -> StepTensors:
        """Every step has the model's shapes, so one step is computed for all of them."""
        kind = kind.removesuffix("_mini")
        known = next((arrays for (k, _), arrays in self._kept.items() if k == kind), None)
        compute = functools.partial(self._arrays, kind, key)
        tensors: dict[str, Lazy] = {
            name: _ComputedTensor(name, array, compute)
            for name, array in (known or compute()).items()
        }
        return StepTensors(self._saved.paths[key.step], tensors, "flax")

    def _arrays(self, kind: str, key: Key) -> dict[str, np.ndarray]:
        with self._lock:
            if (kind, key) not in self._kept:
                self._make_room(key.step)
                model = self._restored(key.step)
                if kind == "weights":
                    arrays = self._probe.weights(model)
                elif kind == "activations":
                    arrays = self._probe.activations(model)
                else:
                    batch = self._gradient_batches[key.gradient_step or 0]
                    arrays = self._probe.gradients(model, batch)
                self._kept[kind, key] = self._probe.on_host(arrays)
            return self._kept[kind, key]

    def _make_room(self, step: int) -> None:
        """Drops the tensors of other steps. Those of `step` stay, as each layer will need them."""
        sizes = {at: sum(x.nbytes for x in arrays.values()) for at, arrays in self._kept.items()}
        for kind, key in list(sizes):
            if key.step != step and sum(sizes.values()) > _KEPT_BYTES:
                del self._kept[kind, key], sizes[kind, key]

    def _restored(self, step: int) -> Any:
        if self._model is None or self._model[0] != step:
            self._model = None  # Otherwise two models would be on the devices at once.
            model = checkpoints.restore(self._saved.checkpoint(step), self._like, **self._options)
            is_linen = isinstance(self._like, tuple) and isinstance(self._like[0], linen.Module)
            self._model = step, (self._like[0], model) if is_linen else model
        return self._model[1]


class _ComputedTensor(Lazy):
    def __init__(
        self, name: str, like: np.ndarray, compute: Callable[[], dict[str, np.ndarray]]
    ) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self._name, self._compute = name, compute

    def read_box(self, box: Box) -> np.ndarray:
        return np.array(self._compute()[self._name][box])  # A copy, which the caller may change.
