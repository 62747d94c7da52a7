"""Qwen-Image makes images, edits them, and splits them into layers."""

from omni_sm_serve.models.family import Family, Traits, size_of_packed_latents

FAMILY = Family(
    "qwen_image",
    pipelines={
        "QwenImagePipeline": Traits(image_input="never"),
        "QwenImageEditPipeline": Traits(image_input="needed"),
        "QwenImageLayeredPipeline": Traits(image_input="needed", uses_alpha=True),
        "QwenImage*": Traits(),
    },
    read_pipeline=size_of_packed_latents,
)
