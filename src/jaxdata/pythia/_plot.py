"""Lines over training steps, on a logarithmic axis that also has a place for step 0."""

import re
from typing import Any

import numpy as np

from jaxdata.errors import require

_DEPTH = re.compile(r"(^|.*?\.)([0-9]{1,6})\.(.+)", re.DOTALL)
_COLUMNS = 3
_MOST_IN_A_LEGEND = 12
_LABELS = {"cka": "CKA", "norm": "Frobenius norm"}


def drawn(
    title: str, metric: str | None, names: list[str], steps: list[int], values: np.ndarray
) -> Any:
    matplotlib = require("matplotlib", "plot", "Plotting")
    figures = require("matplotlib.figure", "plot", "Plotting")  # No pyplot, so no window.
    panels: dict[str, list[tuple[int | None, np.ndarray]]] = {}
    matches = [_DEPTH.fullmatch(name) if metric else None for name in names]
    several_stacks = len({match[1] for match in matches if match}) > 1
    for name, match, row in zip(names, matches, values, strict=True):
        panel = (f"{match[1]}*." * several_stacks + match[3]) if match else name
        panels.setdefault(panel, []).append((match and int(match[2]), row))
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
    low, high = axes.get_xlim()
    if sum(low <= tick <= high for tick in axes.get_xticks()) < 2:  # Those are powers of ten.
        axes.set_xticks(sorted({steps[0], steps[-1]}))
    axes.xaxis.set_major_formatter(_short)
    axes.set_xlabel("training step")
    axes.grid(alpha=0.3)


def _short(step: float, _position: int | None) -> str:
    """In full, 10,000 and 100,000 would run into each other."""
    for unit, suffix in (10**6, "M"), (1000, "k"):
        if step and not step % unit:
            return f"{step // unit:,.0f}{suffix}"
    return f"{step:,.0f}"
