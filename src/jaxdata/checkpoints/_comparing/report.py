"""What `compare` returns."""

import dataclasses

_MOST_ROWS = 40


@dataclasses.dataclass
class LayerResult:
    """The result for one call of a layer. An error is None if it could not be measured."""

    path: str
    torch_path: str
    input_error: float | None = None
    output_error: float | None = None
    ok: bool = True


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The report that `compare` returns. It prints as a table, and is true if the models agree.

    Each error is the norm of the difference divided by the norm of torch's values.

    Attributes:
        first: The Flax path of the first layer that differs, or None. If the mistake is in the code
            between layers, it is the layer after that code, or `(output)`.
        hint: The cause of the difference, or where to look for it. It is empty if the models agree.
        layers: A result for each call of a layer, with the attributes `path`, `torch_path`,
            `input_error`, `output_error` and `ok`.
        error: The error of the outputs when the model runs from start to end on its own
            activations. If all outputs come from a new head, it is the error of the layer before
            that.
        unpaired: Parameters and outputs that torch does not have, such as those of a new head.
    """

    first: str | None
    hint: str
    layers: list[LayerResult]
    error: float | None
    unpaired: list[str]

    @property
    def ok(self) -> bool:
        """Whether all layers and the outputs agree."""
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        start = next((at for at, each in enumerate(self.layers) if not each.ok), 0)
        start = max(min(start - _MOST_ROWS // 2, len(self.layers) - _MOST_ROWS), 0)
        shown = self.layers[start : start + _MOST_ROWS]
        rows = [("layer", "torch", "input", "output", "")] + [
            (
                x.path,
                x.torch_path,
                _text(x.input_error),
                _text(x.output_error),
                "" if x.ok else "differs",
            )
            for x in shown
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if hidden := len(self.layers) - len(shown):
            lines.append(f"and {hidden:,} more in .layers")
        if self.unpaired:
            lines.append(f"Not compared: {', '.join(self.unpaired):.300}")
        verdict = "The models agree."
        if not self.ok:
            verdict = f"The first to differ is {self.first or 'the model'}."
        if self.error is not None:
            verdict += f" The whole model's output differs by {_text(self.error)}."
        return "\n".join([*lines, verdict, self.hint]).rstrip()


def _text(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"
