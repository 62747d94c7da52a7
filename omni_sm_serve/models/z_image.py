"""Z-Image makes images."""

from typing import Any

from omni_sm_serve.models.family import Family, Traits, size_of_packed_latents


def _read_pipeline(pipeline: Any) -> dict[str, Any]:
    return size_of_packed_latents(pipeline) | {"rounds_size": False}


FAMILY = Family("z_image", pipelines={"ZImagePipeline": Traits()}, read_pipeline=_read_pipeline)
