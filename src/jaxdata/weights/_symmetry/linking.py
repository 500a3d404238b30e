"""Follows the axes of a model's parameters through its program, and back to torch's tensors."""

import collections
import dataclasses
from collections.abc import Container, Mapping

from jaxdata._tensors.lazy import Lazy
from jaxdata.checkpoints._shared import Operation, Program, recipes
from jaxdata.weights._symmetry import factors
from jaxdata.weights._symmetry.factors import Axes, freeze, link, new_axes
from jaxdata.weights._symmetry.operations import axes_of_terms, result_axes, shape_of

UNUSED = "is not used for these inputs"
_COPYING = "convert_element_type", "copy", "reshard", "sharding_constraint", "stop_gradient"


@dataclasses.dataclass
class LinkedTensor:
    shape: tuple[int, ...]
    layers: list[Axes]
    """Its axes. For a stack of scanned layers, those of each layer, with None as the first."""
    is_trained: bool = True


def follow(
    program: Program, constants: Container[str]
) -> tuple[dict[str, LinkedTensor], set[Axes]]:
    """The parameters, and the axes of every value. `constants` are leaves that must not move."""
    axes = {
        value: new_axes(
            shape_of(program.types[value]),
            "meets the input" if value in program.inputs else "meets a constant",
        )
        for value in program.constants
    }
    uses, tensors = collections.defaultdict(list), {}
    for operation in program.operations:
        for value in operation.inputs:
            uses[value].append(operation)
    for value, name in program.leaves.items():
        shape = shape_of(program.types[value])
        frozen = "meets a constant" if name in constants else None
        copies, users = [value], []
        for operation in (operation for each in copies for operation in uses[each]):
            if operation.name in _COPYING:
                copies += operation.outputs
            else:
                users.append(operation)
        taken = [_layers_taken(operation, shape) for operation in users]
        # If some rows are left, as of a table of positions, other inputs may use them alike.
        is_stack = taken and all(taken) and len(set().union(*taken)) == shape[0]
        if is_stack and set(copies).isdisjoint(program.results):
            layers = [new_axes((1, *shape[1:]), frozen) for _ in range(shape[0])]
            axes |= dict.fromkeys(copies, ())
            for operation, numbers in zip(users, taken, strict=True):
                for output, number in zip(operation.outputs, numbers, strict=True):
                    axes[output] = layers[number][operation.name == "unstack" :]
        else:
            axes[value], *_ = layers = [new_axes(shape, frozen)]
        tensors[name] = LinkedTensor(shape, layers)
    terms = set()
    for operation in program.operations:
        if operation.outputs[0] not in axes:
            inputs = [axes[value] for value in operation.inputs]
            results = result_axes(operation, inputs)
            axes |= zip(operation.outputs, results, strict=True)
            if operation.name == "dot_general":
                terms.add(axes_of_terms(operation, inputs, results[0]))
    for value in program.results:
        freeze(axes[value], "meets the output")
    return tensors, terms | set(axes.values())


def has_idle_axes(tensors: Mapping[str, LinkedTensor]) -> bool:
    every = (axis for tensor in tensors.values() for axes in tensor.layers for axis in axes)
    atoms = (atom for axis in every for atom in factors.atoms(axis))
    return any(atom.use == factors.Use.IDLE and not atom.frozen for atom in atoms)


def _layers_taken(operation: Operation, shape: tuple[int, ...]) -> list[int]:
    """For each result, its place on the operand's first axis, if the operation only picks those."""
    options = operation.equation.params
    if operation.name == "unstack" and options["axis"] == 0:
        return list(range(shape[0]))
    if operation.name == "slice" and operation.equation.outvars[0].aval.shape == (1, *shape[1:]):
        return [int(options["start_indices"][0])]
    return []


def follow_recipes(
    tensors: Mapping[str, LinkedTensor],
    made_by: Mapping[str, recipes.Recipe],
    stored: Mapping[str, Lazy],
) -> dict[str, LinkedTensor]:
    """The tensors of torch from which the parameters are made, linked to those."""
    found: dict[str, LinkedTensor] = {}
    tied: dict[object, LinkedTensor] = {}  # They move alike, even if Flax has a copy for each.

    def axes_of(step: recipes.Recipe, layer: int | None, is_trained: bool) -> Axes:
        """With a `layer`, they are of that place on the first axis."""
        if isinstance(step, recipes.Load):
            new = LinkedTensor(step.shape, [new_axes(step.shape)], is_trained)
            found[step.name] = tied.setdefault((stored[step.name].identity, step.shape), new)
            axes = found[step.name].layers[0]
        elif layer is not None and _is_stack(step):
            return axes_of(step.inputs[layer], None, is_trained)
        elif layer is not None and _keeps_layers(step):
            return _step_axes(step, [axes_of(each, layer, is_trained) for each in step.inputs], 1)
        else:
            axes = _step_axes(step, [axes_of(each, None, is_trained) for each in step.inputs], 0)
        if layer is None:
            return axes
        freeze(axes[:1], "holds layers")
        return (None, *axes[1:])

    for name, tensor in tensors.items():
        for layer, own in enumerate(tensor.layers):
            if name not in made_by:
                freeze(own, "meets a parameter that torch does not store")
                continue
            place = layer if len(tensor.layers) > 1 else None
            for same in zip(own, axes_of(made_by[name], place, tensor.is_trained), strict=True):
                link(*same)
    return found


def _is_stack(step: recipes.Recipe) -> bool:
    return isinstance(step, recipes.Join) and step.axis == 0 and step.is_stack


def _keeps_layers(step: recipes.Recipe) -> bool:
    if isinstance(step, recipes.Permute):
        return step.axes[0] == 0
    is_plain = not isinstance(step, recipes.Flip | recipes.Call)
    return is_plain and all(each.shape[:1] == step.shape[:1] for each in step.inputs)


def _step_axes(step: recipes.Recipe, inputs: list[Axes], skipped: int) -> Axes:
    """The first `skipped` axes are None, and stay so."""
    match step:
        case recipes.Constant():
            return (None,) * len(step.shape)
        case recipes.Share() | recipes.Affine() | recipes.ExpectZeros():
            return tuple(link(*same) for same in zip(*inputs, strict=True))
        case recipes.Permute():
            return tuple(inputs[0][at] for at in step.axes)
        case recipes.Reshape():
            shapes = step.inputs[0].shape[skipped:], step.shape[skipped:]
            return inputs[0][:skipped] + factors.reshaped(inputs[0][skipped:], *shapes)
        case recipes.Take():
            boxes = zip(inputs[0], step.place[1], strict=True)
            return tuple(factors.sliced(axis, box.start, box.stop) for axis, box in boxes)
        case recipes.Join():
            sizes = [each.shape[step.axis] for each in step.inputs]
            return factors.concatenated(inputs, sizes, step.axis)
    reason = f"goes through the rule's step '{step.describe()}'"
    result = list(new_axes(step.shape, reason))
    kept = []
    if isinstance(step, recipes.Flip | recipes.Resize):
        changed = step.axes if isinstance(step, recipes.Flip) else [step.axis]
        kept = [at for at in range(len(step.shape)) if at not in changed]
    for axes in inputs:
        freeze((axis for at, axis in enumerate(axes) if at not in kept), reason)
    return tuple(inputs[0][at] if at in kept else axis for at, axis in enumerate(result))
