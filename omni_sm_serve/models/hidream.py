"""HiDream-I1 and HiDream-O1 make images from text. vLLM-Omni 0.32 no longer has the first."""

from omni_sm_serve.models.family import Family, Traits

_FROM_TEXT = Traits(image_input="never")

FAMILY = Family("hidream", pipelines={"HiDreamImagePipeline": _FROM_TEXT, "HiDreamO1ImagePipeline": _FROM_TEXT})
