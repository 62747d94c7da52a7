"""Converts an image to what the pipelines expect: upright, 8-bit sRGB, of a useful size, and with no hidden colours."""

import contextlib
import io
import math
import struct
from dataclasses import dataclass
from typing import Literal

from PIL import ExifTags, Image, ImageCms, ImageOps

from omni_sm_serve.errors import BadRequestError, TooLargeError
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.media import sniff_type

_DEEP_GREY = ("I;16", "I;16L", "I;16B", "I")
_BACKGROUND = (255, 255, 255, 255)


@dataclass(frozen=True)
class Wanted:
    """Says what of an image the model makes use of."""

    keeps_alpha: bool
    # The size of the result, which a scaled image must still cover.
    size: tuple[int, int] = (0, 0)
    # An image with more pixels is scaled down.
    shrinks_above: int | None = None
    # Whether an image is cropped to the shape of `size`, or also resized to it.
    fit: Literal["crop", "resize"] | None = None
    # Whether a video can stand in for an image.
    reads_video: bool = True
    # Whether an animation counts as a video. Otherwise it gives its first frame, as in the engine alone.
    plays_animations: bool = False

    def fitted(self, image: Image.Image, resample: Image.Resampling) -> Image.Image:
        width, height = self.size
        has_shape = abs(image.width * height - image.height * width) <= max(self.size)  # to within a pixel
        if not (self.fit and width) or image.size == self.size or (has_shape and self.fit == "crop"):
            return image
        return ImageOps.fit(image, self.size, resample)

    def scale_for(self, width: int, height: int) -> float:
        if self.shrinks_above is None or width * height <= self.shrinks_above:
            return 1
        # By the shorter side, so that it holds whichever way the image is then turned.
        return min(1, max(math.sqrt(limits.USEFUL_PIXELS / (width * height)), max(self.size) / min(width, height)))


def pixels_in(data: bytes) -> int:
    """Returns the number of pixels that an image's header states, or 0 for anything else."""
    with contextlib.suppress(Exception), Image.open(io.BytesIO(data)) as image:
        return image.width * image.height
    return 0


def is_animated(data: bytes) -> bool:
    """Returns whether this is a GIF, PNG or WebP of several frames. A phone's JPEG may hold a second image too."""
    with contextlib.suppress(Exception), _opened(data, "") as image:
        return image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
    return False


def cleaned(data: bytes, name: str, wanted: Wanted, *, is_mask: bool = False) -> bytes | None:
    """Returns the converted image as a PNG, or None if it needs no change. Raises if it cannot be decoded."""
    try:
        with _opened(data, name) as original:
            scale = wanted.scale_for(*original.size)
            size = max(1, round(original.width * scale)), max(1, round(original.height * scale))
            original.draft(None, size if scale < 1 else None)  # a JPEG decodes several times faster at a half or less
            original.load()
            image = _converted(original, keep_alpha=wanted.keeps_alpha, is_mask=is_mask)
            # Any other filter blackens what is transparent, and a white mask with a hole would then be read as strokes.
            resample = Image.Resampling.NEAREST if is_mask and image.has_transparency_data else Image.Resampling.LANCZOS
            if scale < 1:
                is_turned = (image.width > image.height) != (original.width > original.height)
                image = image.resize(size[::-1] if is_turned else size, resample, reducing_gap=2)
            if (image := wanted.fitted(image, resample)) is original:
                return None
            image.info = {}
            image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            return buffer.getvalue()
    except (BadRequestError, TooLargeError):
        raise
    except Exception:  # Pillow's decoders raise many kinds
        raise BadRequestError(_explain_failure(data, name), param=name) from None


def _opened(data: bytes, name: str) -> Image.Image:
    too_large = TooLargeError(f"{name} has more than the limit of {limits.IMAGE_PIXELS:,} pixels.", param=name)
    try:
        image = Image.open(io.BytesIO(data))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise too_large
    if image.format == "EPS":  # Pillow would run Ghostscript on it
        raise ValueError
    return image


def _explain_failure(data: bytes, name: str) -> str:
    kind = sniff_type(data) or ""
    if kind == "image/heic":
        return f"{name} is a HEIC image, which cannot be read here. Export it as JPEG or PNG."
    if kind.startswith("image/"):
        return f"{name} looks like {kind}, but is damaged or cut off."
    return f"{name} must be a PNG, JPEG, WebP, GIF, BMP or TIFF image, but its type is {kind or 'unknown'}."


def _converted(image: Image.Image, *, keep_alpha: bool, is_mask: bool) -> Image.Image:
    profile = image.info.get("icc_profile")
    with contextlib.suppress(SyntaxError, ValueError, struct.error):  # the pixels may be fine despite broken EXIF
        if image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
            image = ImageOps.exif_transpose(image) or image
    if image.mode == "F" and image.getextrema()[1] <= 1:  # type: ignore[operator]
        image = image.point(lambda value: value * 255 + 0.5)
    if image.mode in _DEEP_GREY:  # `convert` would clip it to white
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if is_mask and image.mode in ("1", "L", "LA") and "transparency" not in image.info:
        return image
    if image.has_transparency_data and image.mode != "RGBA":
        image = image.convert("RGBA")
    if profile and not is_mask:
        image = _in_srgb(image, profile)
    if image.mode != "RGBA":
        return image if image.mode == "RGB" else image.convert("RGB")
    if keep_alpha or is_mask:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND), image).convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Converts the image from its colour profile to sRGB. A profile that cannot be applied is ignored.

    Phones and screenshots use Display P3, and print uses CMYK.
    """
    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if image.mode in ("RGB", "RGBA", "CMYK") and "srgb" not in ImageCms.getProfileDescription(own).lower():
            mode = "RGBA" if image.mode == "RGBA" else "RGB"
            return ImageCms.profileToProfile(image, own, ImageCms.createProfile("sRGB"), outputMode=mode) or image
    return image
