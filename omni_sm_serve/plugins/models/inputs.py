"""Validates and converts inputs that go into several models as they are."""

from typing import Any

import numpy as np
from PIL import ImageOps

_LOUDEST = 1e4  # far beyond any real value, and short of overflowing
_WHITE = 250


def check_values(values: Any, name: str) -> None:
    array = np.asarray(values, dtype=float)
    if array.ndim != 1 or not (np.abs(array) <= _LOUDEST).all():
        raise ValueError(f"{name} must hold one row of finite numbers, of at most {_LOUDEST:g}.")


def white_where_edited(mask: Any) -> Any:
    """Returns a mask that is white where the image is to be edited, as the models read only brightness.

    OpenAI's masks are transparent in those places. A canvas gives white strokes on transparent black instead.
    """
    if "A" not in mask.getbands() or (shows := np.asarray(mask.getchannel("A")) >= 128).all():
        return mask.convert("L")
    is_white = np.asarray(mask.convert("L")) >= _WHITE
    has_strokes = shows.any() and is_white[shows].all() and not is_white.all()
    return mask.getchannel("A") if has_strokes else ImageOps.invert(mask.getchannel("A"))
