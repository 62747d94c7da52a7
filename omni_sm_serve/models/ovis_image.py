"""Ovis-Image makes images from text."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("ovis_image", pipelines={"OvisImagePipeline": Traits(image_input="never")})
