"""Runs the model before and after a random permutation, to find any group that is none."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata._tensors.dtypes import is_float
from jaxdata.checkpoints._shared import Program
from jaxdata.errors import DataError
from jaxdata.weights._symmetry.moving import Units, moved, moves_of
from jaxdata.weights._symmetry.structure import PermutationGroup, Plans

_NOISE_VALUES = 1_000_003  # A prime, so that the repeats never line up with an axis.
_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 0.1


class Proof:
    """Values that are missing or all equal would prove nothing, so they get noise."""

    def __init__(self, program: Program, arrays: Mapping[str, Any]) -> None:
        self._rng = np.random.default_rng(0)
        self._noise = self._rng.random(_NOISE_VALUES, np.float32) * 2 - 1
        self._program = program
        self._arrays = {
            name: self._generic(name, arrays[name], program.types[value].dtype)
            for value, name in program.leaves.items()
            if program.is_live(value)
        }
        self._inputs = {
            value: self._generic("", program.constants[value], program.types[value].dtype)
            for value in program.inputs
        }
        dtypes = {getattr(each, "dtype", np.dtype(bool)) for each in program.types}
        is_narrow = any(jnp.issubdtype(each, jnp.floating) and each.itemsize < 4 for each in dtypes)
        self._tolerance = _NARROW_TOLERANCE if is_narrow else _TOLERANCE

    def _generic(self, name: str, array: Any, dtype: np.dtype) -> np.ndarray:
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            return array
        shape, size = array.shape, math.prod(array.shape)
        is_abstract = isinstance(array, jax.ShapeDtypeStruct)
        values = np.zeros(shape, dtype) if is_abstract else np.asarray(array, dtype)
        sample = values.reshape(-1)[:: size // 1024 + 1]
        if name and is_float(dtype) and size == 1 and not sample[0]:
            return np.full(shape, 0.5, dtype)  # A gate that starts shut would hide its branch.
        if not is_float(dtype) or size < 2 or (sample != sample[0]).any():
            return values
        is_matrix = len(shape) > 1 and not name.endswith(("var", "scale"))
        scale = (size / shape[-1]) ** -0.5 if is_matrix and name else 0.5
        middle = float(sample[0]) + (is_abstract and not is_matrix)
        noise = np.roll(self._noise, self._rng.integers(_NOISE_VALUES))[:size] * scale + middle
        return np.resize(noise.astype(dtype), shape)

    @functools.cached_property
    def _run(self) -> Any:
        program = self._program

        def run(given: dict[int, Any]) -> list[Any]:
            known = program.constants | given
            values = known | program.run(program.operations, known.__getitem__)
            return [values[each] for each in program.results]

        return jax.jit(run)

    def _results(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        given = {self._program.value_of[name]: array for name, array in arrays.items()}
        return [np.asarray(each, np.float64) for each in self._run(given | self._inputs)]

    @functools.cached_property
    def _expected(self) -> list[np.ndarray]:
        results = self._results(self._arrays)
        if any(np.isnan(each).any() for each in results):
            raise DataError(
                "The model gives NaN for these inputs, so no symmetry can be proved. Give a real "
                "model, and inputs such as it is trained on."
            )
        return results

    def failures(self, groups: Sequence[PermutationGroup], plans: Plans) -> list[int]:
        """All groups are tried at once. If that changes the results, each half is tried."""
        units = Units(groups)
        moves = {name: moves_of(plans[name], units) for name in self._arrays}
        shifts = self._random_shifts(units)

        def among(numbers: range) -> list[int]:
            own = slice(units.starts[numbers.start], units.starts[numbers.stop])
            some = np.zeros_like(shifts)
            some[own] = shifts[own]
            arrays = {name: moved(np, x, moves[name], some) for name, x in self._arrays.items()}
            if all(map(self._agree, self._results(arrays), self._expected)):
                return []
            if len(numbers) == 1:
                return list(numbers)
            half = len(numbers) // 2
            return among(numbers[:half]) + among(numbers[half:]) or list(numbers)

        return among(range(len(groups))) if groups else []

    def _random_shifts(self, units: Units) -> np.ndarray:
        """No group is left as it was, or has one permutation for all the units that it is in."""
        shifts = units.shifts(np, self._rng.random(units.count))
        for number, group in enumerate(units.groups):
            own = shifts[units.of(number)].reshape(-1, group.size)
            if not own.any() or (group.within and (own == own[0]).all()):
                own[:], own[0, :2] = 0, (1, -1)
        return shifts

    def _agree(self, got: np.ndarray, expected: np.ndarray) -> bool:
        """Masked logits may be infinite or huge, so the scale is a median."""
        differs = got != expected
        errors, sizes = np.abs(got[differs] - expected[differs]), np.abs(expected[differs])
        return not errors.size or bool(
            (errors <= self._tolerance * (sizes + np.median(sizes))).all()
        )
