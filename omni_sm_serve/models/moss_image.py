"""MOSS-Image makes images from text."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("moss_image", pipelines={"MOSSImage*": Traits(image_input="never")})
