"""Writes an uncompressed PNG by copying its rows. Pillow tries five filters on every row, even without compression."""

import struct
import zlib
from typing import Any

import numpy as np
from PIL import Image


def image_of(pixels: Any) -> Image.Image:
    """Returns an image of these rows of RGB bytes that saves quickly as an uncompressed PNG."""
    image = Image.fromarray(pixels)
    image.__class__ = _QuickImage
    return image


class _QuickImage(Image.Image):
    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:  # noqa: A002
        if format == "png" and params == {"compress_level": 0} and self.mode == "RGB":
            fp.write(_stored(np.asarray(self)))
        else:
            super().save(fp, format, **params)


def _stored(pixels: Any) -> bytes:
    height, width, _ = pixels.shape
    rows = np.zeros((height, 1 + 3 * width), np.uint8)  # each begins with its filter, which is none
    rows[:, 1:] = pixels.reshape(height, -1)
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    parts = [b"\x89PNG\r\n\x1a\n"]
    for kind, data in ((b"IHDR", header), (b"IDAT", zlib.compress(rows.data, 0)), (b"IEND", b"")):
        parts += [len(data).to_bytes(4), kind, data, zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)]
    return b"".join(parts)
