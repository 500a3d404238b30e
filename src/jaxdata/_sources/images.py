"""Decodes images. Both libraries release the interpreter's lock, so threads work side by side."""

import dataclasses
import io
import re
import struct

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from jaxdata._util.parsing import Damaged, OverLimit, Unsupported, damage_on, parsing

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".jpe",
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
UNREAD_SUFFIXES = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".svg")
"""Image formats that we cannot decode. Skipping such a file gives a warning."""
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
"""Only these are tried, since for some others, such as EPS, Pillow would run a program."""
_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II\*\0|MM\0\*|....ftypavif",
    re.DOTALL,
)
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What makes an image of each EXIF orientation upright. It is applied last, after resizing."""
_SIDEWAYS = {_TURNS[orientation] for orientation in (5, 6, 7, 8)}
_PILLOW_ERRORS = OSError, SyntaxError, ValueError, EOFError, struct.error, OverflowError, TypeError
_AVIF_ERRORS = RuntimeError, ZeroDivisionError


def is_encoded_image(value: object) -> bool:
    return isinstance(value, bytes) and bool(_START.match(value))


@dataclasses.dataclass(frozen=True)
class ImageDecoder:
    size: tuple[int, int] | None
    """Height and width."""
    mode: str
    """Pillow's name, or `stored` to keep the values, such as a mask's or 16 bits."""

    def __call__(self, data: bytes, name: str = "The image") -> np.ndarray:
        with parsing(name, "an image in a known format"):
            try:
                with damage_on(*_PILLOW_ERRORS, *_AVIF_ERRORS):
                    return self._decoded(data)
            except Image.DecompressionBombError as error:
                raise OverLimit(str(error).rstrip(".")) from None

    def _decoded(self, data: bytes) -> np.ndarray:
        try:
            image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)  # Only its header.
        except UnidentifiedImageError:
            raise Damaged(f"it starts with {data[:8]!r}") from None
        # Pillow turns a TIFF upright by itself.
        turn = None if image.format == "TIFF" else _TURNS.get(image.getexif().get(_ORIENTATION, 1))
        wanted = self.size and (self.size if turn in _SIDEWAYS else self.size[::-1])
        is_photo = image.format in ("JPEG", "MPO") and image.mode == self.mode == "RGB"
        if is_photo and (pixels := _decoded_jpeg(data, wanted or image.size)) is not None:
            if turn is None and wanted in (None, pixels.shape[1::-1]):
                return pixels
            image = Image.fromarray(pixels)
        if self.mode not in ("stored", image.mode):
            image = _converted(image, self.mode)
        if wanted and image.size != wanted:
            # Values that are kept may be a mask's classes, which must not be blended.
            keeps = self.mode == "stored"
            image = image.resize(
                wanted, Image.Resampling.NEAREST if keeps else Image.Resampling.BILINEAR
            )
        return np.array(image if turn is None else image.transpose(turn))


def _decoded_jpeg(data: bytes, least: tuple[int, int]) -> np.ndarray | None:
    """Decodes at the smallest scale, in eighths, that is at least `least` wide and high.

    That saves work in resizing. At full size the pixels equal Pillow's. For an unusual file this
    returns None, and Pillow decodes or refuses it.
    """
    try:
        return simplejpeg.decode_jpeg(
            data, fastdct=False, fastupsample=False, min_width=least[0], min_height=least[1]
        )
    except ValueError:
        return None


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these, and give a white image.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise Unsupported("32-bit values as colours", "Give mode='stored' to keep them.")
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image.convert(mode)
