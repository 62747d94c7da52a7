"""FLUX.2-klein's masks. It reads only their brightness, and fails unless the image has the size of the result."""

import math
from typing import Any

import numpy as np
from PIL import Image

_MOST_PIXELS = 1024 * 1024  # it shrinks a larger image, and not the result


def prepare(request: Any, multiple: int) -> None:
    inputs = request.prompt.get("multi_modal_data") if isinstance(request.prompt, dict) else None
    if not inputs or inputs.get("mask_image") is None or not isinstance(inputs.get("image"), list):
        return
    settings, image = request.sampling_params, inputs["image"][0]
    width, height = settings.width or image.width, settings.height or image.height
    scale = min(1, math.sqrt(_MOST_PIXELS / (width * height)))
    size = settings.width, settings.height = tuple(
        max(1, int(side * scale) // multiple) * multiple for side in (width, height)
    )
    if any(side - side % multiple != wanted for side, wanted in zip(image.size, size, strict=True)) or scale < 1:
        inputs["image"][0] = image.resize(size, Image.Resampling.LANCZOS)
    inputs["mask_image"] = _white_where_edited(inputs["mask_image"])


def _white_where_edited(mask: Any) -> Any:
    """OpenAI's masks are transparent there. White strokes on a transparent ground are as the pipeline wants them."""
    if "A" not in mask.getbands() or (alpha := np.asarray(mask.getchannel("A"))).min() == 255:
        return mask
    is_bright, shows = np.asarray(mask.convert("L")) >= 128, alpha >= 128
    has_strokes = shows.any() and is_bright[shows].all() and not is_bright.all()
    return mask if has_strokes else Image.fromarray(255 - alpha)
