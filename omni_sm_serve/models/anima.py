"""Anima makes images from text."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("anima", pipelines={"Anima*": Traits(image_input="never")})
