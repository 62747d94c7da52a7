"""BAGEL chats, and makes and edits images, with a language model and a diffusion stage."""

from omni_sm_serve.models.family import Family, Traits

# An edit gets the size of its image, whatever the request says.
_IMAGES = Traits(image_fit="resize", outputs_at_once=1, speedups=())

FAMILY = Family(
    "bagel",
    pipelines={"BagelPipeline": _IMAGES},
    renamed_layers={
        r"(?<!bagel\.)language_model\.model\.layers\..*_moe_gen(\.|$)": {"language_model.model": "transformer"}
    },
)
