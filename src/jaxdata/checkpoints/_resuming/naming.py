"""torch numbers an optimizer's parameters. This finds the tensor that each number stands for."""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from jaxdata._tensors.dtypes import is_float
from jaxdata._tensors.lazy import Shape, same_bits
from jaxdata.checkpoints._resuming.order import has_models_order, order_of
from jaxdata.checkpoints._resuming.torch_optimizer import TorchOptimizer, TorchParameter
from jaxdata.checkpoints._rules.names import matches, without_wrappers
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError

Names: TypeAlias = Sequence[str] | Sequence[Sequence[str]]
Named: TypeAlias = dict[str, TorchParameter]
"""The parameters that have moments, by the names of their weights."""

_GIVE_NAMES = (
    "Where torch runs, make the model and the optimizer as the run did (a Trainer's is "
    "trainer.create_optimizer()), and pass the names that this line makes:\n"
    "name = {p: n for n, p in model.named_parameters()}; "
    'names = [[name[p] for p in group["params"]] for group in optimizer.param_groups]'
)
_BUFFERS = ("running_mean", "running_var")
_HEADS = ("lm_head.weight", "embed_out.weight")
_TRAINER_DOES_NOT_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


class _UnclearOrder(Exception):
    """The argument says why the names do not follow from the order."""


def ties_in(weights: Weights) -> dict[str, str]:
    """Maps each tensor to the first name that shares its memory, or of which a head is a copy."""
    tensors, first = weights.tensors, dict[object, str]()
    ties = {name: first.setdefault(each.identity, name) for name, each in tensors.items()}
    others = [name for name in tensors if not name.endswith(_HEADS)]
    for head in (name for name in tensors if name.endswith(_HEADS) and ties[name] == name):
        copies = (name for name in others if same_bits(tensors[head], tensors[name]))
        ties[head] = ties[next(copies, head)]
    return ties


def stated_names(optimizer: TorchOptimizer, given: Names | None) -> list[str] | None:
    """Each parameter's name, from the user or else from the file. None if neither has them."""
    if given is None:
        stored = [each.name for each in optimizer.parameters if each.name is not None]
        return stored if len(stored) == len(optimizer.parameters) else None
    counts = collections.Counter(each.group for each in optimizer.parameters)
    sizes = [counts[group] for group in range(len(optimizer.groups))]
    items: list = list(given) if isinstance(given, Iterable) else []
    if all(isinstance(each, list | tuple) for each in items) and list(map(len, items)) == sizes:
        items = [name for group in items for name in group]
    is_flat = not isinstance(given, str | set) and all(isinstance(each, str) for each in items)
    if not is_flat or len(items) != sum(sizes):
        raise DataError(
            f"{optimizer.path} has groups of {sizes} parameters, and names must be a list of "
            f"names for each, or all of them in one list. {_GIVE_NAMES}"
        )
    return items


def by_names(
    optimizer: TorchOptimizer,
    names: list[str],
    weights: Weights,
    ties: Mapping[str, str],
    ignore: Sequence[str],
) -> Named:
    stored = {short: name for name, short in without_wrappers(weights.tensors).items()}
    short = without_wrappers(names)
    pairs = [(short[n], p) for n, p in zip(names, optimizer.parameters, strict=True) if p.state]
    found: Named = {}
    for name, parameter in _with_prefix_of_weights(pairs, stored, weights):
        if name not in stored and matches(name, ignore):
            continue
        if name not in stored:
            fault = (
                f"{weights.path} has no such tensor. If it is not the model's, name it in ignore. "
                "If the model has other names in memory, give its state_dict() as weights. Or "
                "else the names are wrong"
            )
        elif (shape := weights.tensors[stored[name]].shape) != parameter.shape:
            fault = f"they are {parameter.shape} and it is {shape}, so the names are wrong"
        elif found.setdefault(ties[stored[name]], parameter) is not parameter:
            fault = "it is named twice"
        else:
            continue
        raise DataError(f"{optimizer.path} has moments for {name}, but {fault}. {_GIVE_NAMES}")
    return found


def _with_prefix_of_weights(
    pairs: list[tuple[str, TorchParameter]], stored: Mapping[str, str], weights: Weights
) -> list[tuple[str, TorchParameter]]:
    """Adds or removes a prefix, if the optimizer or the weights cover only a submodule."""
    if any(name in stored for name, _ in pairs) or not pairs:
        return pairs
    keys = weights.checkpoint.key.split(".") if weights.checkpoint else []
    for prefix in (".".join(keys[start:]) + "." for start in range(len(keys))):
        if inside := [(n.removeprefix(prefix), p) for n, p in pairs if n.startswith(prefix)]:
            return inside
    first = pairs[0][0]
    prefixes = [name.removesuffix(first) for name in stored if name.endswith(f".{first}")]
    fitting = [each for each in prefixes if all(each + name in stored for name, _ in pairs)]
    return [(fitting[0] + name, p) for name, p in pairs] if len(fitting) == 1 else pairs


def by_order(
    optimizer: TorchOptimizer, weights: Weights, ties: Mapping[str, str], is_trainer: bool
) -> Named:
    """Infers the names, assuming that each group is in the order of `model.parameters()`."""
    names = [
        name
        for name, tensor in weights.tensors.items()
        if ties[name] == name and is_float(tensor.dtype) and not name.endswith(_BUFFERS)
    ]
    parameters = optimizer.parameters
    is_one_group = len({each.group for each in parameters}) == 1
    if is_one_group and len(names) == len(parameters) and has_models_order(weights, names):
        found = {n: p for n, p in zip(names, parameters, strict=True) if p.state}
        if all(weights.tensors[name].shape == each.shape for name, each in found.items()):
            return found
    decays = [group.get("weight_decay") for group in optimizer.groups]
    is_trainer = is_trainer and len(decays) == 2 and decays[1] == 0
    try:
        return _by_shape(parameters, weights, names, is_one_group, is_trainer)
    except _UnclearOrder as error:
        raise DataError(
            f"{optimizer.path} does not name its optimizer's parameters, and the names do not "
            f"follow from their order: {error}. {_GIVE_NAMES}"
        ) from None


def _by_shape(
    parameters: list[TorchParameter],
    weights: Weights,
    names: list[str],
    is_one_group: bool,
    is_trainer: bool,
) -> Named:
    """Buffers and frozen parameters are passed over only where their shapes show which they are."""
    order = order_of(weights, names)
    alike: dict[Shape, list[TorchParameter]] = {}
    for each in parameters:
        if each.shape is not None:
            alike.setdefault(each.shape, []).append(each)
    found: dict[TorchParameter, str] = {}
    for shape, own in alike.items():
        fitting = [name for name in names if weights.tensors[name].shape == shape]
        if len(fitting) != len(own):
            raise _UnclearOrder(
                f"it has moments for {len(own)} of shape {shape}, and {weights.path} has "
                f"{len(fitting)} such tensors, perhaps with buffers or frozen ones among them"
            )
        if len(own) == 1 or is_one_group:
            groups = [fitting]
        elif is_trainer:
            groups = _by_trainers_groups(fitting, own)
        else:
            raise _UnclearOrder(f"it has several groups, and {_pair(fitting)} have one shape")
        for group in groups:
            group.sort(key=functools.cmp_to_key(order))
            if unknown := [pair for pair in itertools.pairwise(group) if order(*pair) >= 0]:
                raise _UnclearOrder(
                    f"{weights.path} does not keep the model's order, and {_pair(unknown[0])} "
                    "have one shape"
                )
            found |= zip(own[: len(group)], group, strict=True)
            own = own[len(group) :]
    if len(found) > len(alike):  # The order was relied on, so nothing may speak against it.
        for one, other in itertools.pairwise(each for each in parameters if each in found):
            if one.group == other.group and order(found[one], found[other]) > 0:
                raise _UnclearOrder("the shapes show that it is not the model's order")
    return {name: parameter for parameter, name in found.items()}


def _by_trainers_groups(names: list[str], parameters: list[TorchParameter]) -> list[list[str]]:
    """Tensors of one shape. A Trainer puts those that it does not decay into a second group."""
    second = [name for name in names if _TRAINER_DOES_NOT_DECAY.search(name)]
    count = sum(each.group == 1 for each in parameters)
    if count == len(names) and len(parameters[0].shape or ()) == 1:
        return [names]  # It also knows a LayerNorm by its type, which no name shows.
    if len(second) != count:
        raise _UnclearOrder(f"it is unclear which of {_pair(names)} the Trainer has decayed")
    return [[name for name in names if name not in second], second]


def _pair(names: Sequence[str]) -> str:
    return f"{names[0]} and {names[1]}"
