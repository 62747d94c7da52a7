"""LingBot makes video, of a length that it chooses itself."""

from omni_sm_serve.models.family import Family, Traits

FAMILY = Family(
    "lingbot",
    pipelines={
        "LingBotWorld*": Traits(image_input="needed", chooses_length=True),
        "LingBot*": Traits(chooses_length=True),
    },
)
