"""FLUX.1 makes images, and its Kontext model edits them."""

from omni_sm_serve.models.family import (
    ADDED_QKV,
    FIXED_BY_DMD2,
    QKV,
    Family,
    Guidance,
    LayerNames,
    Traits,
    nested,
    sampling_fields_but,
    size_of_packed_latents,
)


def shared_layers(embedders: str, first: str, second: str) -> LayerNames:
    """Returns the names that FLUX.1 and FLUX.2 share. `first` and `second` are the layers of a feed-forward."""
    return {
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "time_in.in_layer": f"{embedders}.timestep_embedder.linear_1",
        "time_in.out_layer": f"{embedders}.timestep_embedder.linear_2",
        "guidance_in.in_layer": f"{embedders}.guidance_embedder.linear_1",
        "guidance_in.out_layer": f"{embedders}.guidance_embedder.linear_2",
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": "norm_out.linear",
        "single_blocks.#.norm.query_norm": "single_transformer_blocks.#.attn.norm_q",
        "single_blocks.#.norm.key_norm": "single_transformer_blocks.#.attn.norm_k",
    } | nested(
        "double_blocks.#.",
        "transformer_blocks.#.",
        {
            "img_attn.qkv": QKV,
            "txt_attn.qkv": ADDED_QKV,
            "img_attn.proj": "attn.to_out.0",
            "txt_attn.proj": "attn.to_add_out",
            "img_attn.norm.query_norm": "attn.norm_q",
            "img_attn.norm.key_norm": "attn.norm_k",
            "txt_attn.norm.query_norm": "attn.norm_added_q",
            "txt_attn.norm.key_norm": "attn.norm_added_k",
            "img_mlp.0": f"ff.{first}",
            "img_mlp.2": f"ff.{second}",
            "txt_mlp.0": f"ff_context.{first}",
            "txt_mlp.2": f"ff_context.{second}",
        },
    )


LAYERS = {
    **shared_layers("time_text_embed", "net.0.proj", "net.2"),
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "double_blocks.#.img_mod.lin": "transformer_blocks.#.norm1.linear",
    "double_blocks.#.txt_mod.lin": "transformer_blocks.#.norm1_context.linear",
    **nested(
        "single_blocks.#.",
        "single_transformer_blocks.#.",
        {"linear1": f"{QKV} proj_mlp", "linear2": "proj_out", "modulation.lin": "norm.linear"},
    ),
}

_XLABS_LAYERS = nested(
    "double_blocks.#.processor.",
    "transformer_blocks.#.",
    {"qkv_lora1": QKV, "qkv_lora2": ADDED_QKV, "proj_lora1": "attn.to_out.0", "proj_lora2": "attn.to_add_out"},
)

_FROM_TEXT = Traits(
    image_input="never",
    guidance=Guidance(usual=1, field="true_cfg_scale", needs_negative_prompt=True),
    unread_fields=sampling_fields_but("guidance_scale", "true_cfg_scale"),
)

FAMILY = Family(
    "flux",
    pipelines={
        "FluxPipeline": _FROM_TEXT,
        "FluxDMD2Pipeline": Traits(image_input="never", unread_fields=FIXED_BY_DMD2),
        "Flux[!2]*": Traits(),
    },
    read_pipeline=size_of_packed_latents,
    distilled={r"flux\.1.schnell": {"num_inference_steps": 4, "guidance_scale": 0.0}},
    original_layer_names=(LAYERS, _XLABS_LAYERS),
    redundant_files=("flux1-*.safetensors", "ae.safetensors"),
)
