"""FLUX.2-klein's masks. It reads only their brightness, and fails unless the image has the size of the result."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from omni_sm_serve.abilities import MASKED_PIXELS

_WHITE = 250


def prepare(request: Any, multiple: int) -> None:
    inputs = request.prompt.get("multi_modal_data") if isinstance(request.prompt, dict) else None
    if not inputs or inputs.get("mask_image") is None or not isinstance(inputs.get("image"), list):
        return
    settings, image = request.sampling_params, inputs["image"][0]
    width, height = settings.width or image.width, settings.height or image.height
    scale = min(1, math.sqrt(MASKED_PIXELS / (width * height)))
    size = settings.width, settings.height = tuple(
        max(1, int(side * scale) // multiple) * multiple for side in (width, height)
    )
    inputs["image"][0] = image.resize(size, Image.Resampling.LANCZOS)
    inputs["mask_image"] = _white_where_edited(inputs["mask_image"]).resize(size)  # the pipeline would crop it


def _white_where_edited(mask: Any) -> Any:
    """OpenAI's masks are transparent there. A canvas gives white strokes on transparent black instead."""
    if "A" not in mask.getbands() or (shows := np.asarray(mask.getchannel("A")) >= 128).all():
        return mask.convert("L")
    is_white = np.asarray(mask.convert("L")) >= _WHITE
    has_strokes = shows.any() and is_white[shows].all() and not is_white.all()
    return mask.getchannel("A") if has_strokes else ImageOps.invert(mask.getchannel("A"))
