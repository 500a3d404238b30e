"""A checkpoint's tensors as the things that one rule can name: modules, and stacks of them."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator

from jaxdata._tensors.lazy import Shape
from jaxdata.checkpoints._matching.offer import Offer
from jaxdata.checkpoints._rules.patterns import opened, with_fields

_STACK_FIELDS = "ie"


@dataclasses.dataclass(frozen=True, eq=False)
class TensorFamily:
    """A torch path, with a field for each axis along which its members would be stacked."""

    path: str
    tensors: tuple[str, ...]
    """Each member's main weight."""
    shape: Shape
    """The shape of one member."""

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parent(self) -> str:
        return self.path.removesuffix(".weight").rpartition(".")[0]


class Families:
    def __init__(self, offer: Offer, available: Collection[str]) -> None:
        self._offer, self._available = offer, available
        names = list(offer.tensors)
        self.order = {name: at / len(names) for at, name in enumerate(names)}
        if names == sorted(names):  # safetensors sorts its names, and that order says nothing.
            self.order = {}
        self._known: dict[tuple[str | None, Shape], list[TensorFamily]] = {}

    def __call__(self, source: str | None, counts: Shape) -> list[TensorFamily]:
        """The modules that have a tensor named `source`, or with None the tensors themselves."""
        if (source, counts) not in self._known:
            found = _stacks(self(source, ()), counts) if counts else self._singles(source)
            self._known[source, counts] = list(found)
        return self._known[source, counts]

    def _singles(self, source: str | None) -> Iterator[TensorFamily]:
        offer, paths = self._offer, dict[str, str]()
        spellings = {source, "gamma", "scale"} if source == "weight" else {source}
        for name, tensor in offer.for_rules.items():
            path, _, last = name.rpartition(".")
            is_matrix = len(offer.tensors[tensor].shape) > 1
            if tensor not in self._available:
                continue
            if source is None:
                paths.setdefault(tensor, name)
            elif last == source or (last in spellings and not is_matrix):
                if name.partition(".")[0] == "lm_head" and tensor in paths:  # Tied by the config.
                    yield TensorFamily(path, (tensor,), offer.tensors[tensor].shape)
                elif tensor not in paths or paths[tensor] == offer.short[tensor]:
                    paths[tensor] = path
            elif source == "weight" and is_matrix:  # A bare parameter.
                paths.setdefault(tensor, name)
        for tensor, path in paths.items():
            yield TensorFamily(path, (tensor,), offer.tensors[tensor].shape)


def _stacks(singles: list[TensorFamily], counts: Shape) -> Iterator[TensorFamily]:
    """Members differ only in as many of their numbers as there are counts."""
    groups: dict[tuple[str, Shape], dict[Shape, TensorFamily]] = collections.defaultdict(dict)
    for each in singles:
        template, numbers = opened(each.path)
        for axes in itertools.combinations(range(len(numbers)), len(counts)):
            fixed = ("{}" if at in axes else number for at, number in enumerate(numbers))
            groups[with_fields(template, fixed), each.shape][tuple(numbers[a] for a in axes)] = each
    for (template, shape), members in groups.items():
        columns = [sorted(set(column)) for column in zip(*members, strict=True)]
        for runs in itertools.product(*map(_runs, columns, counts)):
            if all(index in members for index in itertools.product(*runs)):
                path = with_fields(template, map(_field, _STACK_FIELDS, runs))
                yield TensorFamily(
                    path, tuple(members[at].tensors[0] for at in itertools.product(*runs)), shape
                )


def _runs(numbers: list[int], count: int) -> list[range]:
    """All of the layers; or the first or last ones, or every n-th."""
    step = len(numbers) // count
    if not step:
        return []
    picks = [numbers[:count], numbers[-count:]]
    picks += (
        [numbers[start::step] for start in range(step)]
        if step * count == len(numbers) and step < 7
        else []
    )
    runs = (range(x[0], x[-1] + 1, x[1] - x[0] if count > 1 else 1) for x in picks)
    return list(dict.fromkeys(run for run in runs if len(run) == count))


def _field(name: str, run: range) -> str:
    return field_text(name, run.step, run.start)


def field_text(name: str, factor: int, offset: int) -> str:
    """Writes the field for `factor * name + offset`.

    >>> field_text("i", 1, 0), field_text("i", 2, -1)
    ('{i}', '{2*i-1}')
    """
    return f"{{{f'{factor}*' * (factor != 1)}{name}{f'{offset:+}' * (offset != 0)}}}"
