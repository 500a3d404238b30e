"""Short, stable digests of content and options. Saved states hold them, so none may change."""

import hashlib
from collections.abc import Iterator

import numpy as np


def fingerprint(*parts: object) -> str:
    """Digests text, bytes, numbers, None, arrays, and lists and dicts of them.

    >>> fingerprint("blocks", 2048) == fingerprint("blocks", np.int64(2048))
    True
    """
    digest = hashlib.sha256()
    for chunk in _encoded(parts):
        digest.update(len(chunk).to_bytes(8, "little"))
        digest.update(chunk)
    return digest.hexdigest()[:32]


def spread(size: int, count: int) -> np.ndarray:
    """Up to `count` evenly spaced indices below `size`, with the first and the last."""
    count = min(count, size)
    return np.array([i * (size - 1) // max(count - 1, 1) for i in range(count)], np.int64)


def _encoded(value: object) -> Iterator[bytes]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSTU":
            yield from _encoded(value.tolist())
        else:
            yield f"array {value.dtype.name} {value.shape}".encode()
            yield value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()
    elif isinstance(value, dict):
        yield from _encoded(sorted(value.items(), key=lambda item: item[0]))
    elif isinstance(value, list | tuple):
        yield f"list {len(value)}".encode()
        for item in value:
            yield from _encoded(item)
    elif isinstance(value, bytes | bytearray):
        yield b"bytes " + value
    elif isinstance(value, str):
        yield b"text " + value.encode(errors="surrogatepass")
    elif value is None or isinstance(value, int | float):
        yield repr(value).encode()
    else:
        # Any other repr may hold an address, which differs from run to run.
        yield f"object {type(value).__name__}".encode()
