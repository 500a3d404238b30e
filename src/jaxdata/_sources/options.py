"""The options of `as_source`, checked."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from jaxdata._files.access import DEFAULT_ACCESS, Access
from jaxdata._sources.images import ImageDecoder
from jaxdata.errors import DataError, check_choice, whole_number

MODES = ("RGB", "L", "RGBA", "stored", "bytes")


@dataclasses.dataclass(frozen=True)
class SourceOptions:
    columns: tuple[Any, ...] | None = None
    size: tuple[int, int] | None = None
    """Height and width."""
    mode: str | Mapping[str, str] | None = None
    classes: tuple[str, ...] | None = None
    access: Access = DEFAULT_ACCESS

    @classmethod
    def checked(
        cls, columns: Any, size: Any, mode: Any, classes: Any, access: Access
    ) -> "SourceOptions":
        if size is not None:
            sides = tuple(size) if isinstance(size, Sequence) else (size, size)
            if len(sides) != 2:
                raise DataError(f"size must be a number or (height, width), not {size!r}.")
            size = whole_number("size", sides[0]), whole_number("size", sides[1])
        for each in mode.values() if isinstance(mode, Mapping) else [mode or "RGB"]:
            check_choice("mode", each, MODES)
        return cls(_names("columns", columns), size, mode, _names("classes", classes), access)

    def chosen(self, present: Sequence[Any], where: str) -> list[Any]:
        """The columns to read, of those that the data has."""
        for name in self.columns or ():
            if name not in present:
                raise DataError(f"{where} has no column {name!r}. It has: {list(present)!s:.500}.")
        return list(self.columns or present)

    def decoders(
        self, images: Iterable[str], where: str, usual: Mapping[str, str] | None = None
    ) -> dict[str, ImageDecoder]:
        """For the columns that hold encoded images. `usual` gives a mode other than RGB."""
        modes = {name: (usual or {}).get(name, "RGB") for name in images}
        if not modes and (self.size or self.mode):
            raise DataError(
                f"size and mode are for encoded images, and {where} has none among its columns. "
                "Change other images with a transform."
            )
        if isinstance(self.mode, Mapping):
            if unknown := self.mode.keys() - modes.keys():
                raise DataError(f"mode names {min(unknown)!r}, but the images are {list(modes)}.")
            modes |= self.mode
        elif self.mode:
            modes = dict.fromkeys(modes, self.mode)
        return {
            name: ImageDecoder(self.size, mode) for name, mode in modes.items() if mode != "bytes"
        }

    def identity(self) -> tuple[object, ...]:
        """What a fingerprint must add to the columns that were read. Nothing, by default."""
        return (self.size, self.mode) if self.size or self.mode else ()


def _names(option: str, given: Any) -> tuple[Any, ...] | None:
    if given is None:
        return None
    names = (given,) if isinstance(given, str) else given
    if isinstance(names, Set | Mapping) or not isinstance(names, Iterable):
        raise DataError(f"{option} must be a list of names, not {given!r}.")
    if not (names := tuple(names)) or len(set(names)) < len(names):
        raise DataError(f"{option} must list at least one name, and none twice, not {given!r}.")
    return names
