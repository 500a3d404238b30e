"""One layer of a LoRA adapter (Hu et al., 2021), and DoRA's magnitudes (Liu et al., 2024)."""

import dataclasses
from typing import Any

from jaxdata._tensors.lazy import Box, Lazy, shape_of
from jaxdata._tensors.views import Reshaped
from jaxdata.checkpoints._published.computed import (
    Computed,
    along,
    elementwise,
    is_numpy,
    norms,
    widened,
    working_dtype,
)
from jaxdata.errors import DataError


@dataclasses.dataclass(frozen=True)
class LowRank:
    """Adds `b @ a * scale` to a weight."""

    a: Lazy
    """(r, in), and then a convolution's kernel axes."""
    b: Lazy
    """(out, r), and then a 1 for each kernel axis."""
    scale: float
    fan_in_fan_out: bool = False
    """The weight is (in, out), as in GPT-2."""
    is_embedding: bool = False
    magnitude: Lazy | None = None
    """DoRA's norm for each output."""
    label: str = "A LoRA layer"
    """What errors call it."""

    @property
    def is_plain(self) -> bool:
        """Whether all that it does is add `x @ a.T @ b.T * scale` to a linear layer's output."""
        return len(self.a.shape) == 2 and not self.is_embedding and self.magnitude is None

    def merged(self, weight: Lazy) -> Lazy:
        """The adapted weight, in at least float32."""
        is_transposed = self.fan_in_fan_out or self.is_embedding
        shape = (self.b.shape[0], *self.a.shape[1:])
        self._check_fit(weight, shape[::-1] if is_transposed else shape)

        def compute(box: Box) -> Any:
            change = self._product(box[::-1]).T if is_transposed else self._product(box)
            return weight.read_box(box).astype(dtype, copy=False) + change.astype(dtype)

        dtype = working_dtype(weight)
        result = Computed(compute, [weight, self.a, self.b], weight.shape, dtype)
        if self.magnitude is None:
            return result
        axis = int(is_transposed)
        magnitude = Reshaped(self.magnitude, along(weight, axis))
        return elementwise(
            lambda w, m, norm: w * (m / norm), result, magnitude, norms(result, axis)
        )

    def _product(self, box: Box) -> Any:
        rank = self.a.shape[0]
        a = widened(self.a.read_box((slice(0, rank), *box[1:]))).reshape(rank, -1)
        b = widened(self.b.read((box[0], *[slice(None)] * (len(box) - 1)))).reshape(-1, rank)
        if is_numpy(a) and is_numpy(b):
            product = (b * self.scale) @ a
        else:  # By default, accelerators multiply matrices in less than float32.
            jnp = (b if is_numpy(a) else a).__array_namespace__()
            product = jnp.matmul(b * self.scale, a, precision="highest")
        return product.reshape(shape_of(box))

    def _check_fit(self, weight: Lazy, shape: tuple[int, ...]) -> None:
        if weight.shape == shape:
            return
        fix = "Give the model that the adapter was trained on."
        if weight.shape == shape[::-1] and not self.is_embedding:
            fix += (
                " If this is that model, correct fan_in_fan_out in adapter_config.json: it is true "
                "for GPT-2's Conv1D layers, and false for Linear ones."
            )
        raise DataError(f"{self.label} is for a weight of shape {shape}, not {weight.shape}. {fix}")
