"""Z-Image makes images."""

from typing import Any

from omni_sm_serve.models.family import Family, Guidance, Traits, sampling_fields_but, size_of_packed_latents

_IMAGE = Traits(
    most_images=1, guidance=Guidance(usual=1, off_at=0), unread_fields=sampling_fields_but("guidance_scale", "strength")
)


def _read_pipeline(pipeline: Any) -> dict[str, Any]:
    return size_of_packed_latents(pipeline) | {"rounds_size": False}


FAMILY = Family(
    "z_image",
    pipelines={"ZImagePipeline": _IMAGE},
    read_pipeline=_read_pipeline,
    # Its schedule's last step changes nothing, so these are the 8 that it was distilled for.
    distilled={"z.image.turbo": {"num_inference_steps": 9, "guidance_scale": 0.0}},
)
