"""Lines over training steps, on a logarithmic axis that also has a place for step 0."""

import re
from typing import Any

import numpy as np

from jaxdata.errors import require

_DEPTH = re.compile(r"(?:^|.*?\.)([0-9]{1,6})\.(.+)", re.DOTALL)
_COLUMNS = 3
_MOST_IN_A_LEGEND = 12
_LABELS = {"cka": "CKA", "norm": "Frobenius norm"}


def drawn(
    title: str, metric: str | None, names: list[str], steps: list[int], values: np.ndarray
) -> Any:
    matplotlib = require("matplotlib", "plot", "Plotting")
    figures = require("matplotlib.figure", "plot", "Plotting")  # No pyplot, so no window.
    panels: dict[str, list[tuple[int | None, np.ndarray]]] = {}
    for name, row in zip(names, values, strict=True):
        match = _DEPTH.fullmatch(name) if metric else None
        panels.setdefault(match[2] if match else name, []).append((match and int(match[1]), row))
    depths = sorted({depth for lines in panels.values() for depth, _ in lines if depth is not None})
    shades = matplotlib.colors.ListedColormap(
        matplotlib.colormaps["viridis"](np.linspace(0, 0.9, 256))
    )
    scale = matplotlib.cm.ScalarMappable(matplotlib.colors.Normalize(0, max([1, *depths])), shades)

    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    figure = figures.Figure((4 * columns + 1.2, 3.2 * rows + 0.4), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    handles = {}
    for number, (name, lines) in enumerate(panels.items()):
        shared = figure.axes[0] if number and metric == "cka" else None
        axes = figure.add_subplot(rows, columns, number + 1, sharey=shared)
        for depth, row in lines:
            colour = scale.to_rgba(depth or 0)
            (handles[depth],) = axes.plot(steps, row, ".-", color=colour, linewidth=1.3)
        _label(axes, name, steps)
        if metric and number % columns == 0:
            axes.set_ylabel(_LABELS.get(metric, metric.replace("_", " ")))
        finite = np.concatenate([row[np.isfinite(row)] for _, row in lines])
        if metric in (None, "norm") and finite.size and 0 < 30 * finite.min() < finite.max():
            axes.set_yscale("log")
    if len(depths) > _MOST_IN_A_LEGEND:
        figure.colorbar(scale, ax=figure.axes, label="layer")
    elif depths:
        labels = list(map(str, depths))
        figure.legend(
            [handles[d] for d in depths], labels, title="layer", loc="outside right center"
        )
    return figure


def _label(axes: Any, name: str, steps: list[int]) -> None:
    axes.set_title("".join(c if c.isprintable() else "?" for c in name), parse_math=False, size=10)
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    axes.set_xlim(0.8 * steps[0] - 0.2, 1.3 * steps[-1] + 0.2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("training step")
    axes.grid(alpha=0.3)
