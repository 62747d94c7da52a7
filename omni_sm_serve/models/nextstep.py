"""NextStep makes images from text."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("nextstep", pipelines={"NextStep11Pipeline": Traits(image_input="never")})
