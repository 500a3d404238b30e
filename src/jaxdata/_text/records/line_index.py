"""Counts and finds the records of a file with one on each line, without parsing the others."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdata._files.decoding import decompression_errors

_BLOCK = 1 << 19
_KEPT_LINES = 1 << 16
_LONGEST_LINE = 1 << 26
_JOINED = re.compile(rb'}[ \t]*{[ \t]*"')
_MAY_JOIN = np.isin(np.arange(256), list(b' \t{"'))
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff"
_IS_SOLID = np.isin(np.arange(256), list(_SPACES.encode()), invert=True)
"""True for each byte that occurs in no white-space character."""


class NotLines(Exception):
    """Only parsing all of the file can tell its records apart."""


class _Lines(NamedTuple):
    """The lines of a block that hold a record."""

    numbers: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class Block(NamedTuple):
    size: int
    lines: int
    records: int
    found: _Lines | None
    """Kept only for the first blocks, so that a small file is searched just once."""


def measure(stream: io.BufferedReader, is_json: bool) -> list[Block]:
    blocks: list[Block] = []
    room = _KEPT_LINES
    try:
        while data := stream.read(_BLOCK):
            if not blocks:  # Before a line is read to its end, which may be the end of the file.
                _check_start(data, is_json)
            data += (rest := stream.readline(_LONGEST_LINE))
            if len(rest) == _LONGEST_LINE or b"\0" in data:
                raise NotLines
            found, count = _find(data, is_json, check=True)
            room -= count
            blocks.append(Block(len(data), count, len(found.numbers), found if room > 0 else None))
    except decompression_errors():
        raise NotLines from None  # The parser will say where the damage is.
    return blocks


def pick(
    stream: io.BufferedReader, is_json: bool, blocks: list[Block], ordinals: np.ndarray
) -> Iterator[tuple[int, bytes]]:
    """The number and the bytes of the line of each record, for ascending ordinals."""
    firsts = [0, *itertools.accumulate(block.records for block in blocks)]
    bounds, line = ordinals.searchsorted(firsts).tolist(), 1
    for number, block in enumerate(blocks):
        if bounds[number] == len(ordinals):
            return
        wanted = ordinals[bounds[number] : bounds[number + 1]] - firsts[number]
        if len(wanted):
            data = stream.read(block.size)
            found = (each[wanted].tolist() for each in block.found or _find(data, is_json)[0])
            yield from ((line + n, data[a:b]) for n, a, b in zip(*found, strict=True))
        else:
            stream.seek(block.size, io.SEEK_CUR)
        line += block.lines


def _check_start(data: bytes, is_json: bool) -> None:
    text = data.removeprefix(codecs.BOM_UTF8).lstrip()
    if (is_json and text[:1] not in b"{") or text[:2] in (codecs.BOM_LE, codecs.BOM_BE):
        raise NotLines


def _has_joined_values(data: bytes, values: np.ndarray) -> bool:
    """In valid JSON, a closing brace meets an opening one only between two values at the top."""
    closings = np.flatnonzero(values[:-2] == ord("}"))
    likely = closings[_MAY_JOIN[values[closings + 1]] & _MAY_JOIN[values[closings + 2]]]
    return any(_JOINED.match(data, at) for at in likely.tolist())


def _find(data: bytes, is_json: bool, check: bool = False) -> tuple[_Lines, int]:
    values = np.frombuffer(data if data.endswith(b"\n") else data + b"\n", np.uint8)
    stops = np.flatnonzero(values == ord("\n"))
    starts = np.concatenate([[3 * data.startswith(codecs.BOM_UTF8)], stops[:-1] + 1])
    if b"\r" in data:
        returns = values[stops - 1] == ord("\r")
        if check and returns.sum() != np.count_nonzero(values == ord("\r")):
            raise NotLines
        stops = stops - returns
    filled = stops > starts
    if is_json and check:
        whole = (values[starts] == ord("{")) & (values[stops - 1] == ord("}"))
        if not whole[filled].all() or _has_joined_values(data, values):
            raise NotLines
    elif not is_json:
        solid = _IS_SOLID[values[starts]] | _IS_SOLID[values[(starts + stops) // 2]]
        for i in np.flatnonzero(filled & ~solid).tolist():
            line = data[starts[i] : stops[i]].decode(errors="replace")
            filled[i] = bool(line.lstrip("\ufeff").strip())
    return _Lines(np.flatnonzero(filled), starts[filled], stops[filled]), len(stops)
