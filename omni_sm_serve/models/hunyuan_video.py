"""HunyuanVideo 1.5 makes video from text or from an image."""

from dataclasses import replace

from omni_sm_serve.models.family import Family, Traits

_VIDEO = Traits(usual_frames=121)

FAMILY = Family(
    "hunyuan_video",
    pipelines={
        "HunyuanVideo15Pipeline": replace(_VIDEO, image_input="never"),
        "HunyuanVideo15ImageToVideoPipeline": replace(_VIDEO, image_input="needed"),
        "HunyuanVideo15*": _VIDEO,
    },
    engine_names={"HunyuanVideo15I2VPipeline": "HunyuanVideo15ImageToVideoPipeline"},
)
