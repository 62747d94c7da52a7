"""ERNIE-Image makes images from text."""

from typing import Any

from omni_sm_serve.models.family import Family, Guidance, Preset, Traits, sampling_fields_but

_IMAGE = Traits(image_input="never", guidance=Guidance(usual=1), unread_fields=sampling_fields_but("guidance_scale"))


def _read_pipeline(pipeline: Any) -> dict[str, Any]:
    return {"size_multiple": pipeline.vae_scale_factor}


FAMILY = Family(
    "ernie_image",
    presets={"ernie-image-turbo": Preset("baidu/ERNIE-Image-Turbo", "image", "ml.g6e.xlarge")},
    pipelines={"ErnieImagePipeline": _IMAGE},
    read_pipeline=_read_pipeline,
    distilled={"ernie.image.turbo": {"num_inference_steps": 8, "guidance_scale": 1.0}},
)
