"""Qwen-Image makes images, edits them, and splits them into layers."""

from dataclasses import replace
from typing import Any

from omni_sm_serve.models.family import (
    FIXED_BY_DMD2,
    Family,
    Guidance,
    Traits,
    sampling_fields_but,
    size_of_packed_latents,
)

_EDIT = Traits(
    image_input="needed",
    guidance=Guidance(usual=4, field="true_cfg_scale", needs_negative_prompt=True),
    unread_fields=sampling_fields_but("guidance_scale", "true_cfg_scale"),
)


def _read_pipeline(pipeline: Any) -> dict[str, Any]:
    """Reads the size rule, and whether the checkpoint has the embedding through which guidance_scale works."""
    has_embedding = getattr(pipeline.transformer, "guidance_embeds", True)
    return size_of_packed_latents(pipeline) | {"unread_fields": () if has_embedding else ("guidance_scale",)}


FAMILY = Family(
    "qwen_image",
    pipelines={
        "QwenImagePipeline": replace(_EDIT, image_input="never"),
        "QwenImageDMD2Pipeline": Traits(image_input="never", unread_fields=FIXED_BY_DMD2),
        "QwenImageEditPipeline": _EDIT,
        "QwenImageEditPlusPipeline": _EDIT,
        "QwenImageLayeredPipeline": Traits(image_input="needed", uses_alpha=True),
        "QwenImage*": Traits(),
    },
    read_pipeline=_read_pipeline,
)
