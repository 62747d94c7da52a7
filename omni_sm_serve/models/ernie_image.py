"""ERNIE-Image makes images from text."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("ernie_image", pipelines={"ErnieImagePipeline": Traits(image_input="never")})
