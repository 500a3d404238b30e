"""Decodes images with Pillow, which releases the interpreter's lock while it works."""

import dataclasses
import io
import re
import struct
from typing import Any

import numpy as np

from jaxdata._util.parsing import OverLimit, Unsupported, damage_on, parsing
from jaxdata.errors import require

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
)
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
"""Only these are tried, since for some others, such as EPS, Pillow would run a program."""
_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II\*\0|MM\0\*|....ftypavif",
    re.DOTALL,
)
_ORIENTATION = 0x0112
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
"""For each EXIF orientation, the number of the `Image.Transpose` that undoes it."""


def pillow() -> Any:
    return require("PIL.Image", "images", "Decoding images")


def is_encoded_image(value: object) -> bool:
    return isinstance(value, bytes) and bool(_START.match(value))


def opened_image(data: bytes) -> Any:
    """With only its header read."""
    return pillow().open(io.BytesIO(data), formats=_FORMATS)


@dataclasses.dataclass(frozen=True)
class ImageDecoder:
    size: tuple[int, int] | None
    """Height and width."""
    mode: str
    """Pillow's name, or `stored` to keep the values, such as a mask's or 16 bits."""

    def __call__(self, data: bytes, name: str = "The image") -> np.ndarray:
        library = pillow()
        errors = OSError, SyntaxError, ValueError, EOFError, struct.error, OverflowError, TypeError
        with parsing(name, "an image in a known format"):
            try:
                with damage_on(*errors):
                    return np.array(self._decoded(opened_image(data), library))
            except library.DecompressionBombError as error:
                raise OverLimit(str(error).rstrip(".")) from None

    def _decoded(self, image: Any, library: Any) -> Any:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION))
        if image.format == "TIFF":  # Pillow turns these itself.
            turn = None
        wanted = self.size and (self.size if turn in (2, 4, 5, 6) else self.size[::-1])
        if wanted:  # A JPEG can be decoded at a half, a quarter or an eighth, which is quicker.
            image.draft(None, wanted)
        if self.mode not in ("stored", image.mode):
            image = _converted(image, self.mode, library)
        if wanted and image.size != wanted:
            # Values that are kept may be a mask's classes, which must not be blended.
            image = image.resize(
                wanted, library.NEAREST if self.mode == "stored" else library.BILINEAR
            )
        return image if turn is None else image.transpose(turn)


def _converted(image: Any, mode: str, library: Any) -> Any:
    if image.mode.startswith("I;16"):  # Pillow would clip these, and give a white image.
        image = library.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise Unsupported("32-bit values as colours", "Give mode='stored' to keep them.")
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image.convert(mode)
