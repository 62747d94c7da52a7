"""FLUX.2, with its small model klein, makes and edits images."""

from omni_sm_serve.models import flux
from omni_sm_serve.models.family import (
    USUAL_SPEEDUPS,
    Family,
    Preset,
    Traits,
    sampling_fields_but,
    size_of_packed_latents,
)

LAYERS = {
    **flux.shared_layers("time_guidance_embed", "linear_in", "linear_out"),
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
    "single_blocks.#.linear1": "single_transformer_blocks.#.attn.to_qkv_mlp_proj",
    "single_blocks.#.linear2": "single_transformer_blocks.#.attn.to_out",
}


FAMILY = Family(
    "flux2",
    presets={"flux2-klein": Preset("black-forest-labs/FLUX.2-klein-4B", "image", "ml.g6.xlarge")},
    pipelines={
        # klein shrinks a larger image, and with a mask the result must have the image's size.
        "Flux2KleinPipeline": Traits(
            max_masked_pixels=1024 * 1024,
            unread_fields=("negative_prompt", *sampling_fields_but("guidance_scale", "strength")),
            speedups=(*USUAL_SPEEDUPS, "image bytes"),
        ),
        "Flux2*": Traits(),
    },
    read_pipeline=size_of_packed_latents,
    distilled={r"flux\.2.klein.\d+b": {"num_inference_steps": 4, "guidance_scale": 1.0}},
    original_layer_names=(LAYERS,),
    redundant_files=("flux-2-*.safetensors", "flux2-*.safetensors", "ae.safetensors"),
)
