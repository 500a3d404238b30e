"""Looks over a zoo before it is used: its architectures, and its broken models."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._files.access import access_with
from jaxdata._util.progress import Progress
from jaxdata.errors import DataError
from jaxdata.weights._measuring import Architecture
from jaxdata.weights._models import find_members, name_of, open_member, tensor_filter


@dataclasses.dataclass(frozen=True, repr=False)
class Survey:
    """The architectures and the broken models that `survey` found. Print it for a summary.

    A checkpoint is named by its path, and a parameter tree by its position in the list.

    Attributes:
        architectures: The usable models, in one list for each set of tensor names and shapes. The
            longest list is first. Pass one of them to `fit` and `zoo` as `only`.
        problems: A dict that says what is wrong with each of the other models. Pass it to `fit` and
            `zoo` as `leave_out`.
    """

    architectures: list[list[str | int]]
    problems: dict[str | int, str]

    def __repr__(self) -> str:
        def named(member: str | int) -> str:
            return name_of(member, member) if isinstance(member, int) else member

        total = sum(map(len, self.architectures)) + len(self.problems)
        return "\n".join(
            [
                *(
                    f"Architecture {number}: {len(members):,} usable, such as {named(members[0])}"
                    for number, members in enumerate(self.architectures)
                ),
                f"Problems in {len(self.problems):,} of {total:,} models",
                *(f"{named(member)}: {problem}" for member, problem in self.problems.items()),
            ]
        )


def survey(
    checkpoints: Any,
    *,
    include: str | Sequence[str] = "*",
    exclude: str | Sequence[str] = (),
    key: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Survey:
    """Groups a zoo's models by architecture, and finds the unreadable, NaN and diverged ones.

    Each model is read once. A model counts as diverged if one of its tensors is over 10 times as
    large as in the majority of models with its architecture, and over 3 times as large as a typical
    tensor.

    Args:
        checkpoints: The models, in any form that `fit` takes.
        include: Globs for the names of the tensors to look at.
        exclude: Globs for the names of the tensors to leave out.
        key: The part of each checkpoint to read, as for `checkpoints.read`.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.
        progress: A function that is called with the number of models done, and the total.

    Returns:
        A `Survey`.

    >>> print(survey([{"w": np.array([-x, x])} for x in (1.0, 2.0, np.nan, 900.0)]))
    Architecture 0: 2 usable, such as Tree 0
    Problems in 2 of 4 models
    Tree 2: 'w' holds NaN, infinity or a negative variance
    Tree 3: 'w' is 450 times as large as in any usual model
    """
    access = access_with(storage_options)
    members = find_members(checkpoints, access)
    selection = tensor_filter(include, exclude, key, members)
    groups: dict[object, tuple[Architecture, dict[int, np.ndarray]]] = {}
    problems: dict[int, str] = {}
    for number, member in enumerate(members):
        try:
            model = open_member(member, selection, where := name_of(member, number), access)
            shapes = frozenset((name, tuple(each.shape)) for name, each in model.tensors.items())
            if shapes not in groups:
                groups[shapes] = Architecture(model), {}
            architecture, found = groups[shapes]
            found[number] = architecture.measure(model, where)
        except DataError as error:
            problems[number] = f"it cannot be read ({error})"
        if progress:
            progress(number + 1, len(members))
    for architecture, found in groups.values():
        for check in architecture.not_finite, architecture.outliers:
            numbers = list(found)
            for at, problem in check(list(found.values())).items() if found else ():
                problems[numbers[at]] = problem
                del found[numbers[at]]
    names = [member if isinstance(member, str) else at for at, member in enumerate(members)]
    sound = [[names[number] for number in found] for _, found in groups.values() if found]
    return Survey(
        sorted(sound, key=len, reverse=True), {names[at]: problems[at] for at in sorted(problems)}
    )
