"""From the names in a torch checkpoint to those of a Flax model."""

import contextlib
import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from jaxdata.errors import DataError

Renamer: TypeAlias = Callable[[str], str]
Rename: TypeAlias = Renamer | Sequence[tuple[str, str]] | Mapping[str, str]
"""A function of a module's path, or (pattern, replacement) pairs for `re.sub`, applied in order."""

_RECURRENT = re.compile(r"((?:weight|bias)_[ih]h)_(l[0-9]+(?:_reverse)?)")
_CELLS = {"l0": ("", "cell", "forward_rnn.cell"), "l0_reverse": ("backward_rnn.cell",)}
"""Where Flax keeps the cells of a single layer."""
_IN_CELL = re.compile(
    r"(?P<path>.*?)(?<![^.])(?:(?P<layer>l[0-9]+(?:_reverse)?)\.)?(?P<side>(?:for|back)ward_rnn\.)?"
    r"(?P<cell>cell\.)?(?P<name>(?:weight|bias)_[ih]h)"
)


def renamer(rename: Rename | None) -> Renamer:
    if callable(rename):
        return rename
    try:
        pairs = rename.items() if isinstance(rename, Mapping) else rename or ()
        rules = [(re.compile(pattern), replacement) for pattern, replacement in pairs]
        for pattern, replacement in rules:
            pattern.sub(replacement, "")
    except (re.error, TypeError, ValueError, IndexError) as error:
        raise DataError(
            f"rename must be a function, or (regular expression, replacement) pairs: {error}."
        ) from error

    def apply(path: str) -> str:
        for pattern, replacement in rules:
            path = pattern.sub(replacement, path)
        return path

    return apply


def without_wrappers(names: Iterable[str]) -> dict[str, str]:
    """Each name, less what `torch.compile` and `DistributedDataParallel` put into it."""
    clean = {name: re.sub(r"(?<![^.])_orig_mod\.", "", name) for name in names}
    while clean and all(name.startswith("module.") for name in clean.values()):
        clean = {name: short.removeprefix("module.") for name, short in clean.items()}
    return clean


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def join(*keys: str) -> str:
    return ".".join(key.strip(".") for key in keys if key.strip("."))


def renamed(name: str, rename: Renamer) -> str:
    path, _, leaf = name.rpartition(".")
    return join(rename(path) if path else "", leaf)


def other_readings(name: str, rename: Renamer) -> Iterator[str]:
    """Other names for the tensor, from splitting it differently into module and parameter."""
    *path, leaf = name.split(".")
    readings = [
        (path[:-1], join(*path[-1:], leaf)),
        ([*path, leaf], ""),
    ]  # `out_proj`; `cls_token`.
    if joined := re.fullmatch(r"(.+)_(weight|bias)", leaf):  # `in_proj_weight`.
        readings.append(([*path, joined[1]], joined[2]))
    if stacked := _RECURRENT.fullmatch(leaf):  # Each layer of an LSTM or GRU is a Flax cell.
        readings = [([*path, stacked[2]], stacked[1])]
        readings += [([*path, stacked[2]], f"cell.{stacked[1]}")]
        layer, _, reverse = stacked[2].partition("_")
        side = "backward" if reverse else "forward"
        readings += [([*path, layer], f"{side}_rnn.cell.{stacked[1]}")]
        readings += [(path, join(each, stacked[1])) for each in _CELLS.get(stacked[2], ())]
    for module, rest in readings:
        with contextlib.suppress(KeyError):  # A function that looks its paths up.
            yield join(rename(join(*module)) if module else "", rest)


def as_recurrent(name: str, is_unrolled: bool) -> str:
    """The name that `torch.nn.LSTM` has for a cell's tensor. It undoes `other_readings`.

    >>> as_recurrent("rnn.cell.weight_ih", True), as_recurrent("rnn.l1.bias_hh", False)
    ('rnn.weight_ih_l0', 'rnn.bias_hh_l1')
    """
    found = _IN_CELL.fullmatch(name)
    if not found or not (found["layer"] or (is_unrolled and found["cell"])):
        return name
    side = "_reverse" if found["side"] == "backward_rnn." else ""
    return f"{found['path']}{found['name']}_{found['layer'] or 'l0'}{side}"


def unique(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The old name for each new one."""
    found: dict[str, str] = {}
    for old, new in pairs:
        if found.setdefault(new, old) != old:
            raise DataError(f"{found[new]!r} and {old!r} would both become {new!r}. Fix rename.")
    return found
