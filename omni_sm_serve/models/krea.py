"""Krea 2 makes images from text."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("krea", pipelines={"Krea2Pipeline": Traits(image_input="never")})
