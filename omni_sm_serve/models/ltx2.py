"""LTX-2 makes video with sound."""

from dataclasses import replace

from omni_sm_serve.models.family import Family, Traits

_VIDEO = Traits(makes_video=True, reads_video=False, usual_frames=121)

FAMILY = Family(
    "ltx2",
    pipelines={
        "LTX2TextToAudio*": Traits(image_input="never"),
        "LTX2I2VDMD2Pipeline": replace(_VIDEO, image_input="needed"),
        "LTX2*": _VIDEO,
    },
)
