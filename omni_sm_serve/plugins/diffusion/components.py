"""Finds the denoisers and the text encoders of a pipeline."""

import contextlib
from typing import Any

from omni_sm_serve import models

_USUAL_DENOISERS = ("transformer", "transformer_2", "unet", "dit")


def denoisers(pipeline: Any) -> dict[str, Any]:
    found = {}
    _, traits = models.of_pipeline(type(pipeline).__name__)
    for name in traits.denoisers or getattr(pipeline, "_dit_modules", None) or _USUAL_DENOISERS:
        with contextlib.suppress(AttributeError):
            found[name] = pipeline.get_submodule(name)
    return found


def text_encoders(pipeline: Any) -> dict[str, Any]:
    return {name: module for name, module in pipeline.named_children() if name.startswith("text_encoder")}
