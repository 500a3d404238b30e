"""What each of JAX's operations does to the axes of its operands."""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeAlias

from jaxdata.checkpoints._shared import Operation
from jaxdata.weights._symmetry import factors
from jaxdata.weights._symmetry.factors import Axes, Factor, Use, freeze, link, mark_used, new_axes

POSITION = "is a position in an image or a sequence"

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite le le_to lgamma log log1p logistic lt lt_to max min
    mul ne neg nextafter not or pow real reduce_precision rem reshard round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
    square stage stop_gradient sub tan tanh xor
"""


class _Equation:
    """One operation, with the axes and shapes of its operands."""

    def __init__(self, operation: Operation, inputs: Sequence[Axes]) -> None:
        equation = operation.equation
        self.inputs, self.first = inputs, inputs[0] if inputs else ()
        self.options: dict[str, Any] = equation.params
        self.shapes = [shape_of(each.aval) for each in equation.invars]
        self.results = [shape_of(each.aval) for each in equation.outvars]
        self.reason = f"goes through {operation.name}"

    def keeping(self, kept: Container[int], operands: int | None = 1) -> list[Axes]:
        """For results of the operands' rank. Those axes pass through, and the others freeze."""
        same = list(enumerate(zip(*self.inputs[:operands], strict=True)))
        freeze((each for at, axes in same if at not in kept for each in axes), self.reason)
        return [
            tuple(link(*axes) if at in kept else frozen[at] for at, axes in same)
            for frozen in (new_axes(shape, self.reason) for shape in self.results)
        ]


def shape_of(abstract_value: Any) -> tuple[int, ...]:
    return tuple(getattr(abstract_value, "shape", ()))


def result_axes(operation: Operation, inputs: Sequence[Axes]) -> list[Axes]:
    return _RULES.get(operation.name, _unknown)(_Equation(operation, inputs))


def axes_of_terms(operation: Operation, inputs: Sequence[Axes], result: Axes) -> Axes:
    """Those of a matrix product before its sum. `x @ x.T` compares the units of different rows."""
    (left, right), (summed, _) = inputs, operation.equation.params["dimension_numbers"]
    return *result, *(left[a] or right[b] for a, b in zip(*summed, strict=True))


_Rule: TypeAlias = Callable[[_Equation], list[Axes]]
_RULES: dict[str, _Rule] = {}


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _without(axes: Iterable[Any], places: Container[int]) -> tuple[Any, ...]:
    return tuple(axis for at, axis in enumerate(axes) if at not in places)


def _unknown(step: _Equation) -> list[Axes]:
    reason = f"{step.reason}, for which there is no rule"
    freeze(itertools.chain(*step.inputs), reason)
    return [new_axes(shape, reason) for shape in step.results]


@_rule(_ELEMENTWISE)
def _elementwise(step: _Equation) -> list[Axes]:
    return [tuple(link(*same) for same in zip(*filter(None, step.inputs), strict=True))]


@_rule("device_put optimization_barrier")
def _unchanged(step: _Equation) -> list[Axes]:
    return list(step.inputs)


@_rule("iota")
def _iota(step: _Equation) -> list[Axes]:
    axes, counted = new_axes(step.results[0], "meets a constant"), step.options["dimension"]
    return [tuple(axis if at == counted else None for at, axis in enumerate(axes))]


@_rule("broadcast_in_dim")
def _broadcast(step: _Equation) -> list[Axes]:
    placed = dict(zip(step.options["broadcast_dimensions"], step.first, strict=True))
    return [tuple(map(placed.get, range(len(step.results[0]))))]


@_rule("tile")
def _tile(step: _Equation) -> list[Axes]:
    both = zip(step.first, step.options["reps"], strict=True)
    return [tuple(axis and factors.product(Factor(count), axis) for axis, count in both)]


@_rule("transpose")
def _transpose(step: _Equation) -> list[Axes]:
    return [tuple(step.first[at] for at in step.options["permutation"])]


@_rule("reshape")
def _reshape(step: _Equation) -> list[Axes]:
    order = step.options["dimensions"] or range(len(step.first))
    axes, shape = tuple(step.first[at] for at in order), [step.shapes[0][at] for at in order]
    return [factors.reshaped(axes, shape, step.results[0])]


@_rule("squeeze")
def _squeeze(step: _Equation) -> list[Axes]:
    return [_without(step.first, step.options["dimensions"])]


@_rule("slice")
def _slice(step: _Equation) -> list[Axes]:
    options = step.options
    strides = options["strides"] or [1] * len(step.first)
    (axes,) = step.keeping([at for at, stride in enumerate(strides) if stride == 1])
    ranges = zip(axes, options["start_indices"], options["limit_indices"], strides, strict=True)
    return [tuple(factors.sliced(x, a, b) if stride == 1 else x for x, a, b, stride in ranges)]


@_rule("split")
def _split(step: _Equation) -> list[Axes]:
    return _parts(step.first, step.options["axis"], step.options["sizes"])


@_rule("unstack")
def _unstack(step: _Equation) -> list[Axes]:
    parts = _parts(step.first, axis := step.options["axis"], [1] * len(step.results))
    return [_without(each, [axis]) for each in parts]


def _parts(axes: Axes, axis: int, sizes: Iterable[int]) -> list[Axes]:
    if all(size == 1 for size in sizes):
        freeze([axes[axis]], "is taken apart")
    return [
        (*axes[:axis], factors.sliced(axes[axis], int(start), int(stop)), *axes[axis + 1 :])
        for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])
    ]


@_rule("concatenate")
def _concatenate(step: _Equation) -> list[Axes]:
    axis = step.options["dimension"]
    return [factors.concatenated(step.inputs, [shape[axis] for shape in step.shapes], axis)]


@_rule("stack")
def _stack(step: _Equation) -> list[Axes]:
    axes, at = [link(*same) for same in zip(*step.inputs, strict=True)], step.options["axis"]
    return [(*axes[:at], *new_axes([len(step.inputs)], step.reason), *axes[at:])]


@_rule("pad")
def _pad(step: _Equation) -> list[Axes]:
    widths = step.options["padding_config"]
    plain = [at for at, (low, high, inner) in enumerate(widths) if min(low, high) >= 0 == inner]
    axes = list(step.keeping(plain)[0])
    for at in plain:
        (low, high, _), size = widths[at], step.shapes[0][at]
        if low or high:
            stretches = Factor(int(low)), axes[at] or Factor(size), Factor(int(high))
            axes[at] = link(factors.joined(*stretches))
    return [tuple(axes)]


@_rule("dot_general")
def _dot(step: _Equation) -> list[Axes]:
    (left, right), (summed, batched) = step.inputs, step.options["dimension_numbers"]
    for a, b in zip(*summed, strict=True):
        mark_used([link(left[a], right[b])], Use.SUMMED if left[a] and right[b] else Use.IDLE)
    batch = [link(left[a], right[b]) for a, b in zip(*batched, strict=True)]
    free = _without(left, [*summed[0], *batched[0]]) + _without(right, [*summed[1], *batched[1]])
    return [(*batch, *free)]


@_rule("conv_general_dilated")
def _convolution(step: _Equation) -> list[Axes]:
    if step.options["batch_group_count"] > 1:
        return _unknown(step)
    orders, count = step.options["dimension_numbers"], step.options["feature_group_count"]
    (batch, channels, *places), (outputs, inputs, *taps) = (
        [axes[at] or Factor(shape[at]) for at in order]
        for axes, shape, order in zip(step.inputs, step.shapes, orders, strict=False)
    )
    freeze(places + taps, reason := POSITION)
    groups, within = factors.divide(channels, channels.size // count)
    mark_used([link(within, inputs)], Use.SUMMED if step.first[orders[0][1]] else Use.IDLE)
    link(groups, factors.divide(outputs, outputs.size // count)[0])
    result = list(new_axes(step.results[0], reason))
    result[orders[2][0]], result[orders[2][1]] = link(batch), link(outputs)
    return [tuple(result)]


@_rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor")
def _reduce(step: _Equation) -> list[Axes]:
    mark_used(step.first[at] for at in step.options["axes"])
    return [_without(step.first, step.options["axes"])]


@_rule("argmax argmin")
def _reduce_to_index(step: _Equation) -> list[Axes]:
    freeze((step.first[at] for at in step.options["axes"]), step.reason)
    return [_without(step.first, step.options["axes"])]


@_rule("reduce_window_max reduce_window_min reduce_window_sum")
def _pool(step: _Equation) -> list[Axes]:
    keys = "window_dimensions", "window_strides", "base_dilation", "padding"
    windows = zip(*(step.options[key] for key in keys), strict=True)
    step.reason = POSITION
    return step.keeping([at for at, window in enumerate(windows) if window == (1, 1, 1, (0, 0))])


@_rule("cumsum cumprod cummax cummin cumlogsumexp rev sort top_k")
def _along_axes(step: _Equation) -> list[Axes]:
    options, rank = step.options, len(step.first)
    along = options.get("dimensions", [options.get("dimension", options.get("axis", -1)) % rank])
    return step.keeping(_without(range(rank), along), None)


@_rule("dynamic_slice")
def _dynamic_slice(step: _Equation) -> list[Axes]:
    sizes = enumerate(zip(step.shapes[0], step.results[0], strict=True))
    return step.keeping([at for at, (whole, part) in sizes if whole == part])


@_rule("dynamic_update_slice")
def _dynamic_update(step: _Equation) -> list[Axes]:
    sizes = enumerate(zip(*step.shapes[:2], strict=True))
    return step.keeping([at for at, (whole, part) in sizes if whole == part], 2)


@_rule("gather")
def _gather(step: _Equation) -> list[Axes]:
    numbers = step.options["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    batched = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    windows = dict(zip(numbers.offset_dims, _without(range(len(step.first)), dropped), strict=True))
    return [_indexed(step, step.results[0], windows, list(batched))]


@_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(step: _Equation) -> list[Axes]:
    numbers, shape = step.options["dimension_numbers"], step.shapes[0]
    step.first = tuple(a or b for a, b in zip(step.first, new_axes(shape), strict=True))
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    batched = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    windows = dict(
        zip(numbers.update_window_dims, _without(range(len(shape)), dropped), strict=True)
    )
    for same in zip(
        step.inputs[2], _indexed(step, step.shapes[2], windows, list(batched)), strict=True
    ):
        link(*same)
    return [step.first]


def _indexed(
    step: _Equation, shape: Sequence[int], windows: dict[int, int], batched: list[tuple[int, int]]
) -> Axes:
    """The axes of what a gather takes or a scatter puts. `windows` are the operand's own."""
    operand, (*rows, index), reason = step.first, step.inputs[1], "is looked up by index"
    for own, theirs in batched:
        rows[theirs] = link(operand[own], rows[theirs])
    whole = {own for at, own in windows.items() if shape[at] == step.shapes[0][own]}
    freeze([index, *_without(operand, whole | {own for own, _ in batched})], reason)
    frozen, each_row = new_axes(shape, reason), iter(rows)
    return tuple(
        next(each_row) if at not in windows else operand[windows[at]] if windows[at] in whole else x
        for at, x in enumerate(frozen)
    )
