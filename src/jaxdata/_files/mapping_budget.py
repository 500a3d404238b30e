"""Counts the memory mappings of all sources. A process has a limit, at which JAX crashes."""

import collections
import pathlib
import threading
import weakref

_MOST_OPTIONAL = 32_768  # Beyond this, files that need no mapping get ordinary reads.
_LEFT_FOR_OTHERS = 16_384
_LINUX_DEFAULT = 65_530

_used = 0
_released: collections.deque[int] = collections.deque()  # The garbage collector takes no lock.
_counting = threading.Lock()


def reserve_mappings(owner: object, count: int, *, are_needed: bool = False) -> bool:
    """Whether there is room for that many more. They count for as long as `owner` lives."""
    global _used
    most = most_mappings() if are_needed else min(most_mappings(), _MOST_OPTIONAL)
    with _counting:
        while _released:
            _used -= _released.pop()
        if _used + count > most:
            return False
        _used += count
    weakref.finalize(owner, _released.append, count).atexit = False
    return True


def most_mappings() -> int:
    try:
        allowed = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
    except (OSError, ValueError):
        allowed = _LINUX_DEFAULT
    return max(allowed - _LEFT_FOR_OTHERS, allowed // 2)
