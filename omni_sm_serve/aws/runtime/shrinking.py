"""Shrinks the images of a request that is too large for SageMaker, as one photo from a phone can be."""

import contextlib
import io
import json
import math
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageOps

from omni_sm_serve.aws.runtime.bodies import takes_media
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import media

# Each attempt scales every image to at most this many pixels, so an image and its mask keep the same size.
_PIXELS = (math.inf, *(side * side for side in (3072, 2048, 1536, 1024, 768)))
_JPEG_QUALITY = 92
# A smaller file gains too little to be worth its loss.
_LEAST_LOSSY_BYTES = 256 * 1024
_JPEG_MODES = ("RGB", "L", "CMYK", "YCbCr")
_PNG_MODES = ("RGB", "L", "RGBA", "LA", "P", "1", "I;16")


class _InlineImage:
    """Holds an image that a request carries, and its place there."""

    def __init__(self, holder: Any, key: Any, name: str) -> None:
        self.name = name
        self._holder, self._key, self._text = holder, key, holder[key]
        data = media.to_upload(name, self._text).read()
        with Image.open(io.BytesIO(data)) as image:
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise ValueError("an animation would lose its frames")
            self._image = ImageOps.exif_transpose(image) or image
        if self._image.mode not in _JPEG_MODES + _PNG_MODES:
            raise ValueError("neither format holds such pixels")
        if self._image.mode == "RGBA" and self._image.getchannel("A").getextrema() == (255, 255):  # as in a screenshot
            self._image = self._image.convert("RGB")
        is_opaque, is_mask = self._image.mode in _JPEG_MODES and not self._image.has_transparency_data, "mask" in name
        self._is_lossy = is_opaque and not is_mask and len(data) > _LEAST_LOSSY_BYTES
        # Any other filter blackens what is transparent, and a white mask with a hole would then be read as strokes.
        self._filter = Image.Resampling.NEAREST if is_mask and not is_opaque else Image.Resampling.LANCZOS

    def shrink(self, pixels: float) -> str | None:
        """Puts the image in its place with at most so many pixels, and says what it has become if it has changed."""
        image, scale = self._image, math.sqrt(pixels / (self._image.width * self._image.height))
        if scale < 1:
            image = image.resize([max(1, int(side * scale)) for side in image.size], self._filter)
        elif not self._is_lossy:
            return None
        kind = "JPEG" if self._is_lossy or image.mode not in _PNG_MODES else "PNG"
        image.save(file := io.BytesIO(), kind, quality=_JPEG_QUALITY, icc_profile=image.info.get("icc_profile"))
        text = media.to_data_url(file.getvalue(), Image.MIME[kind] if self._text.startswith("data:") else None)
        self._holder[self._key] = text if isinstance(text, str) else bytes(text.text).decode()
        return f"{self.name} as a {image.width}x{image.height} {kind}"


def fitted(body: bytes, limit: int) -> bytes:
    """Returns the JSON with its images made just small enough for `limit`, or as it is if that cannot help."""
    images = list(_images(document := json.loads(body), ""))
    for pixels in _PIXELS if images else ():
        changes = [change for image in images if (change := image.shrink(pixels))]
        if len(smaller := json.dumps(document, separators=(",", ":")).encode()) <= limit:
            log.warning(
                "The request has %s bytes, and SageMaker takes %s. Sending %s. An s3:// URI would keep the original.",
                f"{len(body):,}",
                f"{limit:,}",
                ", ".join(changes),
            )
            return smaller
    return body


def _images(holder: Any, name: str) -> Iterator[_InlineImage]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        field = key if isinstance(key, str) and key != "url" else name
        if isinstance(value, dict | list):
            yield from _images(value, field)
        elif isinstance(value, str) and takes_media(field):
            with contextlib.suppress(Exception):  # it is no image, or the server will say what is wrong with it
                yield _InlineImage(holder, key, field)
