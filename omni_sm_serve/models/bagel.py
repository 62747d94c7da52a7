"""BAGEL chats, and makes and edits images, with a language model and a diffusion stage."""

from omni_sm_serve.models.family import Family, Preset, Traits, sampling_fields_but

# On 0.28 an edit gets the size of its image, whatever the request says, with at least 256 pixels on each side.
_IMAGES = Traits(
    image_fit="resize", size_multiple=16, unread_fields=sampling_fields_but(), outputs_at_once=1, speedups=()
)

FAMILY = Family(
    "bagel",
    presets={"bagel": Preset("ByteDance-Seed/BAGEL-7B-MoT", "image", "ml.g6e.4xlarge")},
    pipelines={"BagelPipeline": _IMAGES},
    renamed_layers={
        r"(?<!bagel\.)language_model\.model\.layers\..*_moe_gen(\.|$)": {"language_model.model": "transformer"}
    },
)
