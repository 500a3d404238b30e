"""Reads steps and other numbers from the names of checkpoints and their folders."""

import re
from fractions import Fraction

from jaxdata.errors import DataError, warn

STEP_FIELDS = ("step", "steps", "iter", "iteration", "checkpoint", "ckpt", "epoch", "ep")
"""The words that count a run's progress, with the finest first."""
EPOCH_WORDS = ("epoch", "epochs", "ep")
STEP_WORDS = (*(each for each in STEP_FIELDS if each not in EPOCH_WORDS), "iters", "ba")
COUNT = r"[0-9]{1,18}+(?![0-9])(?:\.[0-9]++)?+(?:e[-+]?[0-9]{1,2}(?![0-9]))?+(?:[kmb](?![a-z]))?+"
"""A number of steps as people write it: `500`, `1e5` or `1.5k`."""
_UNITS = {"k": 10**3, "m": 10**6, "b": 10**9}
_COUNTS = {*STEP_FIELDS, "seed", "run", "version", "fold", "trial", "class", "model"}
_COUNTS |= {"bs", "width", "depth", "rank"}
_RATES = {"lr", "wd", "acc", "dropout", "momentum"}
_NUMBER = r"\d++(?:\.\d++)?+(?:[eE][-+]?\d++)?+(?![kKmMbB](?![A-Za-z]))"  # Not the 10 of `10k`.


def number_in(path: str, field: str) -> int | float | None:
    """The number after a word in a file's name, or else in the nearest folder's that has one.

    A name that could be read in two ways is an error.

    >>> [number_in("lr0.01_seed4/epoch=3-step=100.ckpt", each) for each in ("lr", "epoch", "acc")]
    [0.01, 3, None]
    >>> number_in("out/checkpoint-500/model.safetensors", "checkpoint")
    500
    """
    parts = path.rstrip("/").split("/")
    for up, part in enumerate(reversed(parts)):
        if (number := _labelled_number(path, part, field, is_file=not up)) is not None:
            # `lr0.1/checkpoints/a.pt` is clear, but `epoch200_sweep/run1/a.pt` is not.
            if up > 1 and (field.lower() in STEP_FIELDS or not part[-1].isdigit()):
                warn(
                    f"The {field} of checkpoints below {'/'.join(parts[:-up])} is taken from that "
                    "folder's name, as no nearer name has one. If it is wrong, give a table."
                )
            return number
        is_under_field = parts[-up - 2 : -up - 1] and parts[-up - 2].lower() == field.lower()
        if is_under_field and (bare := _bare_number(part)):
            return _number(bare)
        if field.lower() in STEP_FIELDS and (count := number_after(field.lower(), part)):
            return int(count) if count.denominator == 1 else float(count)  # As in `step_10k`.
    return None


def _labelled_number(path: str, name: str, field: str, *, is_file: bool) -> int | float | None:
    word, is_count = re.escape(field), field.lower() in _COUNTS
    # The first release read only this spelling, in the file's own name, and took the first.
    plain = re.search(rf"(?:^|_){word}()(-?{_NUMBER})(?=[_.]|$)", name) if is_file else None
    found = (
        [plain] if plain else [*re.finditer(rf"(?i)(?<![a-z]){word}([=_: ]?)(-?{_NUMBER})", name)]
    )
    # In `max_epoch=100-epoch=3`, the first is the end of another field's name.
    found = [each for each in found if not re.search("[A-Za-z]_$", name[: each.start()])] or found
    numbers = []
    for each in found:
        text, after = each[2], name[each.end() :]
        has_other_point = text.lstrip("-").isdecimal() and re.match(r"[p_]\d", after)
        is_doubtful = text == "0" and field.lower() in _RATES if plain else not is_count
        if has_other_point and is_doubtful:
            raise DataError(
                f"In {path}, the {field} may be {text} or a decimal written with {after[0]!r} for "
                "its point. Give the zoo as a table, or a function that reads these names."
            )
        is_dashed = "-" in (name[each.start() - 1 : each.start()], after[:1])
        if not each[1] and (is_count or field.lower() in _RATES or is_dashed):
            text = text.removeprefix("-")  # The dash only separates.
        numbers.append(_number(text))
    if len(set(numbers)) > 1:
        raise DataError(
            f"{path} gives {field} as both {min(numbers)} and {max(numbers)}. Give the field's "
            f"whole name, such as val_{field}, or give the zoo as a table."
        )
    return numbers[0] if numbers else None


def _stem(name: str) -> str:
    return re.sub(r"(\.[A-Za-z]\w*)+$", "", name)


def _bare_number(name: str) -> str | None:
    return stem if re.fullmatch(_NUMBER, stem := _stem(name)) else None


def _number(text: str) -> int | float:
    return int(text) if text.removeprefix("-").isdecimal() else float(text)


def number_after(word: str, path: str) -> Fraction | None:
    """The number after a word in a file's name, or else in the nearest folder's that has one.

    >>> [int(number_after("step", each)) for each in ("global_step20/model.pt", "step-1.5K-105b")]
    [20, 1500]
    """
    # In `100_steps_5_epochs`, each number comes before its word.
    plural = r"(?<![0-9])(?<![0-9][-_])" * word.endswith("s")
    pattern = rf"(?<![a-z]){plural}(?:global)?{word}[-=_: ]?({COUNT})"
    found = (re.search(pattern, part) for part in reversed(path.lower().split("/")))
    return next((count_of(each[1]) for each in found if each), None)


def has_step_word(name: str) -> bool:
    return any(number_after(word, name) is not None for word in (*STEP_WORDS, *EPOCH_WORDS))


def count_of(text: str) -> Fraction:
    return Fraction(text.rstrip("kmb")) * _UNITS.get(text[-1], 1)
