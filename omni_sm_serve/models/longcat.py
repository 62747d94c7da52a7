"""LongCat makes and edits images, and makes video."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family(
    "longcat",
    pipelines={
        "LongCatImagePipeline": Traits(image_input="never"),
        "LongCatImageEditPipeline": Traits(image_input="needed"),
        "LongCatVideo*": Traits(usual_frames=93),
    },
)
