"""Qwen-Image makes images, edits them, and splits them into layers."""

from omni_sm_serve.models.family import Family, Guidance, Traits, size_of_packed_latents

_GUIDANCE = Guidance(usual=4, field="true_cfg_scale")

FAMILY = Family(
    "qwen_image",
    pipelines={
        "QwenImagePipeline": Traits(image_input="never", guidance=_GUIDANCE),
        "QwenImageDMD2Pipeline": Traits(image_input="never"),
        "QwenImageEditPipeline": Traits(image_input="needed", guidance=_GUIDANCE),
        "QwenImageEditPlusPipeline": Traits(image_input="needed", guidance=_GUIDANCE),
        "QwenImageLayeredPipeline": Traits(image_input="needed", uses_alpha=True),
        "QwenImage*": Traits(),
    },
    read_pipeline=size_of_packed_latents,
)
