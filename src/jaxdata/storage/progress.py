"""How long work reports on itself. The library draws nothing; the commands draw a bar."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[int, int | None], object]
"""Is given how much is done, and the total if that is known."""
