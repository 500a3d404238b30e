"""Plots tables as lines over training steps."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxdata.errors import require

_Values: TypeAlias = tuple[list[str], list[int], np.ndarray]
"""One run's layer names, its steps, and its values as `[names, steps]`."""
_Panels: TypeAlias = dict[str, list[tuple[int | None, np.ndarray]]]
"""Maps each panel's title to the depth and values of its lines."""

_DEPTHS = [
    re.compile(rf"({before})([0-9]{{1,6}})(|\..*)", re.DOTALL)
    for before in (r".*#", r"|.*?\.", r".*?[A-Za-z_-](?<![0-9]x)")
]
"""Patterns for a layer's depth, tried in order: `mlp#3`, `layers.3`, then `Dense_3` or `fc3`."""
_COLUMNS = 3
_MOST_IN_A_LEGEND = 12
_LABELS = {"cka": "CKA", "debiased_cka": "debiased CKA", "pwcca": "PWCCA", "norm": "Frobenius norm"}
_OF_ONE_SCALE = ("cka", "debiased_cka", "pwcca")
_MAY_SPAN_DECADES = (None, "norm", "max_norm", "nuclear_norm", "spectral_norm", "condition_number")


def drawn(title: str, metric: str | None, runs: Mapping[str, _Values]) -> Any:
    """Draws the figure. Several runs get a column each, and the panels of a row share a scale."""
    matplotlib = require("matplotlib", "plot", "Plotting")
    figures = require("matplotlib.figure", "plot", "Plotting")  # No pyplot, so no window.
    places = _places([name for names, _, _ in runs.values() for name in names], bool(metric))
    panels: dict[str, _Panels] = {run: {} for run in runs}
    for run, (names, _, values) in runs.items():
        for name, row in zip(names, values, strict=True):
            panels[run].setdefault(places[name][0], []).append((places[name][1], row))
    depths = sorted({depth for _, depth in places.values() if depth is not None})
    shades = matplotlib.colors.ListedColormap(
        matplotlib.colormaps["viridis"](np.linspace(0, 0.9, 256))
    )
    scale = matplotlib.cm.ScalarMappable(matplotlib.colors.Normalize(0, max([1, *depths])), shades)

    titles = list(dict.fromkeys(panel for panel, _ in places.values()))
    cells = [(panel, run) for panel in titles for run in runs]
    columns = len(runs) if len(runs) > 1 else min(len(cells), _COLUMNS)
    rows = -(-len(cells) // columns)
    figure = figures.Figure((4 * columns + 1.2, 3.2 * rows + 0.4), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    is_linear = all(_are_evenly_spaced(steps) for _, steps, _ in runs.values())
    handles, scales = {}, dict[str, Any]()
    for number, (panel, run) in enumerate(cells):
        if panel not in panels[run]:
            continue
        group, steps = "" if metric in _OF_ONE_SCALE else panel, runs[run][1]
        axes = figure.add_subplot(rows, columns, number + 1, sharey=scales.get(group))
        scales.setdefault(group, axes)
        for depth, row in panels[run][panel]:
            colour = scale.to_rgba(depth or 0)
            (handles[depth],) = axes.plot(steps, row, ".-", color=colour, linewidth=1.3)
        _label(axes, f"{run}: {panel}" if run else panel, steps, is_linear)
        if metric and number % columns == 0:
            axes.set_ylabel(_LABELS.get(metric, metric.replace("_", " ")), parse_math=False)
        lines = [row for own in panels.values() for _, row in own.get(panel, ())]
        finite = np.concatenate([row[np.isfinite(row)] for row in lines])
        if metric in _MAY_SPAN_DECADES and finite.size and 0 < 30 * finite.min() < finite.max():
            axes.set_yscale("log")
    if len(depths) > _MOST_IN_A_LEGEND:
        figure.colorbar(scale, ax=figure.axes, label="layer")
    elif depths:
        labels = list(map(str, depths))
        figure.legend(
            [handles[d] for d in depths], labels, title="layer", loc="outside right center"
        )
    return figure


def _places(names: list[str], by_depth: bool) -> dict[str, tuple[str, int | None]]:
    """Returns each name's panel and depth. Titles omit a prefix that all numbered layers share."""
    found = {
        name: next(filter(None, (each.fullmatch(name) for each in _DEPTHS)), None)
        for name in names
        if by_depth
    }
    stacks = {match[1] for match in found.values() if match}
    places: dict[str, tuple[str, int | None]] = {name: (name, None) for name in names}
    for name, match in found.items():
        if match:
            stack, depth, rest = match.groups()
            is_plain = len(stacks) == 1 and rest and rest[1:] not in places
            places[name] = rest[1:] if is_plain else f"{stack}*{rest}", int(depth)
    return places


def _are_evenly_spaced(steps: list[int]) -> bool:
    """The first gap and the last may be shorter, as in 1, 100, 200, 300, 350."""
    gaps = np.diff(steps).tolist()
    return gaps.count(max(gaps, default=0)) >= max(2, len(gaps) - 2)


def _label(axes: Any, name: str, steps: list[int], is_linear: bool) -> None:
    axes.set_title("".join(c if c.isprintable() else "?" for c in name), parse_math=False, size=10)
    if is_linear:
        axes.locator_params("x", integer=True, nbins=5)
    else:  # Unlike a plain logarithmic axis, this one has a place for step 0.
        axes.set_xscale("symlog", linthresh=1, linscale=0.4)
        axes.set_xlim(0.8 * steps[0] - 0.2, 1.3 * steps[-1] + 0.2)
    low, high = axes.get_xlim()
    if sum(low <= tick <= high for tick in axes.get_xticks()) < 2:  # Too few powers of ten.
        axes.set_xticks(sorted({steps[0], steps[-1]}))
    axes.xaxis.set_major_formatter(_short)
    axes.set_xlabel("training step")
    axes.grid(alpha=0.3)


def _short(step: float, _position: int | None) -> str:
    """Writes a step as `10k`, since labels such as 10,000 and 100,000 would overlap."""
    for unit, suffix in (10**6, "M"), (1000, "k"):
        if step and not step % unit:
            return f"{step // unit:,.0f}{suffix}"
    return f"{step:,.0f}"
