"""Reads training steps from the names of checkpoints, folders and hub revisions."""

import collections
import itertools
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

from jaxdata._util.path_numbers import COUNT, EPOCH_WORDS, STEP_WORDS, count_of, number_after
from jaxdata.errors import DataError

NAME_THE_STEPS = "Give a glob of one run's checkpoints, or a dict from each step to its path."

_COUNTS_SOMETHING_ELSE = re.compile(
    r"(?<![a-z])(seed|run|v|version|fold|trial|rank|shard|part|top|lr|wd|bs|acc|loss|width|depth"
    r"|layers?|(res|dense)net|vgg|fp|int)[-=_]?$"
)


def numbered(names: Iterable[str], prefix: str) -> dict[int, str]:
    """The names that are exactly `prefix` and a number, in the order of those numbers.

    >>> numbered(["step_10", "step_2", "latest"], "step_")
    {2: 'step_2', 10: 'step_10'}
    """
    found = (re.fullmatch(rf"{prefix}([0-9]{{1,18}})", name) for name in names)
    return dict(sorted((int(each[1]), each[0]) for each in found if each))


def steps_of(paths: Sequence[str]) -> list[int | None]:
    """The step of each checkpoint of one run, or None where its path has none.

    All paths are read in the same way, the first of these that gives any step: the number after a
    word such as `step` or `epoch`; a name that is only a number, as Orbax's are; or the one whole
    number that varies among names that are otherwise alike. Names that could be read in two ways
    are an error.

    >>> steps_of(["out/checkpoint-500", "out/checkpoint-1k", "out/gpt2_final.pt"])
    [500, 1000, None]
    >>> steps_of(["seed1/10/default", "seed1/20/default"])
    [10, 20]
    >>> steps_of(["resnet18_5_0.93.pt", "resnet18_7_0.41.pt", "resnet18_best.pt"])
    [5, 7, None]
    """
    parts = [_without_suffixes(path.rstrip("/")).lower().split("/") for path in paths]
    shared = len(shared_folders(paths))
    own = ["/".join(each[shared:]) for each in parts]
    # The folders that all paths share come last. They number a checkpoint that is alone.
    near = ["/".join(each[-3:]) for each in parts]
    found = _by_word(own, paths) or _by_bare_number(own) or _by_varying_number(own, paths)
    found = found or _by_word(near, paths) or _by_bare_number(near) or [None] * len(paths)
    for path, step in zip(paths, found, strict=True):
        if step is not None and (step.denominator != 1 or step >= 2**63):
            raise DataError(
                f"{path} is numbered {float(step):g}, which cannot be a step. {NAME_THE_STEPS}"
            )
    return [None if step is None else int(step) for step in found]


def shared_folders(paths: Iterable[str]) -> list[str]:
    """The names of the folders that all paths start with."""
    levels = zip(*(path.rstrip("/").split("/")[:-1] for path in paths), strict=False)
    return [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]


def _by_word(names: list[str], paths: Sequence[str]) -> list[Fraction | None] | None:
    """Uses the word that tells the most names apart, and on a tie the one that counts steps."""
    numbers = {w: [number_after(w, name) for name in names] for w in (*STEP_WORDS, *EPOCH_WORDS)}
    best = max(numbers, key=lambda word: len(set(numbers[word]) - {None}))
    for other in STEP_WORDS if best in EPOCH_WORDS else EPOCH_WORDS:
        rows = zip(numbers[best], numbers[other], paths, strict=True)
        both = sorted((a, b, path) for a, b, path in rows if a is not None and b is not None)
        for earlier, later in itertools.pairwise(both):
            if later[1] < earlier[1]:
                raise DataError(
                    f"{earlier[2]} comes before {later[2]} by its {best}, but after it by its "
                    f"{other}. The count may start again in each epoch, or these may be two "
                    f"runs. {NAME_THE_STEPS}"
                )
    return numbers[best] if set(numbers[best]) != {None} else None


def _by_bare_number(names: list[str]) -> list[Fraction | None] | None:
    """Reads `500.pt`, and `500/default` too."""
    found = [re.search(rf"(?:^|/)({COUNT})(/[^/0-9]*)?$", name) for name in names]
    if _are_model_sizes([each[1] for each in found if each]):
        return None
    return [count_of(each[1]) if each else None for each in found]


def _by_varying_number(names: list[str], paths: Sequence[str]) -> list[Fraction | None] | None:
    """Reads `model_500.pt` and `model_900.pt`. A decimal, such as a loss, may vary too."""
    # Text and numbers alternate in each of these lists. The text alone is the name's template.
    pieces = [re.split(f"({COUNT})", name) for name in names]
    by_template = collections.defaultdict(list)
    for at, each in enumerate(pieces):
        if len(each) > 1:
            by_template[tuple(each[::2])].append(at)
    if not (series := [members for members in by_template.values() if len(members) > 1]):
        return None
    members, first = series[0], pieces[series[0][0]]
    columns = {place: [pieces[at][place] for at in members] for place in range(1, len(first), 2)}
    varying = [
        place
        for place, texts in columns.items()
        if len(set(texts)) > 1 and all(re.fullmatch(r"[0-9]+|[0-9.]+[kmb]", t) for t in texts)
    ]
    if (
        len(series) > 1
        or len(varying) != 1
        or _COUNTS_SOMETHING_ELSE.search(first[varying[0] - 1])
        or _are_model_sizes(columns[varying[0]])
    ):
        raise DataError(
            f"The names of {paths[members[0]]} and {paths[series[-1][-1]]} do not say which number "
            f"is the step, as step_100 would. {NAME_THE_STEPS}"
        )
    steps = dict(zip(members, map(count_of, columns[varying[0]]), strict=True))
    return [steps.get(at) for at in range(len(names))]


def _are_model_sizes(texts: list[str]) -> bool:
    """Such as `70m` and `1.4b`. It is also true of no numbers at all."""
    return all(text[-1] in "mb" for text in texts)


def _without_suffixes(path: str) -> str:
    return re.sub(r"(\.[A-Za-z]+)+$", "", path)
