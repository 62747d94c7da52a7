"""HiDream-I1 makes images from text. vLLM-Omni 0.32 no longer has it."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family("hidream", pipelines={"HiDreamImagePipeline": Traits(image_input="never")})
