"""Places within a file. Those counted from the start of a slice can be added up to the file's."""

import functools
from typing import NamedTuple

_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # As zlib has them, with the bits reversed.


class Cursor(NamedTuple):
    """What has been read since the start of a file, or of a slice of it."""

    offset: int = 0
    """The byte at which the next line begins, in the whole file after decompression."""
    lines: int = 0
    records: int = 0
    crc: int = 0
    """The running CRC of the records, as in a `Position`."""
    crc_bytes: int = 0
    """How many bytes `crc` covers."""

    def then(self, later: "Cursor") -> "Cursor":
        """Adds what was read of a slice that begins here."""
        return Cursor(
            max(self.offset, later.offset),
            self.lines + later.lines,
            self.records + later.records,
            joined_crc(self.crc, later.crc, later.crc_bytes),
            self.crc_bytes + later.crc_bytes,
        )


START = Cursor()


def joined_crc(first: int, second: int, second_bytes: int) -> int:
    """The CRC-32 of two strings in a row: zlib's `crc32_combine`, which Python lacks.

    >>> import zlib
    >>> joined_crc(zlib.crc32(b"jax"), zlib.crc32(b"data"), 4) == zlib.crc32(b"jaxdata")
    True
    """
    for bit in range(second_bytes.bit_length()):
        if second_bytes >> bit & 1:
            first = _product(first, _factor(bit))
    return first ^ second


@functools.cache
def _factor(bit: int) -> int:
    """What `2**bit` following bytes multiply a CRC by. For one byte it is x^8."""
    return _product(_factor(bit - 1), _factor(bit - 1)) if bit else _ONE >> 8


def _product(a: int, b: int) -> int:
    product = 0
    for degree in range(32):
        if a & (_ONE >> degree):
            product ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product
