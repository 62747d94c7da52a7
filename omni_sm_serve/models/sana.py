"""SANA-Video makes video from text or from an image."""

from dataclasses import replace

from omni_sm_serve.models.family import Family, Traits

_VIDEO = Traits(makes_video=True, chooses_length=True)

FAMILY = Family(
    "sana",
    pipelines={
        "SanaVideoPipeline": replace(_VIDEO, image_input="never"),
        "SanaImageToVideoPipeline": replace(_VIDEO, image_input="needed"),
        "SanaWmPipeline": replace(_VIDEO, image_input="needed"),
        "Sana*": _VIDEO,
    },
)
