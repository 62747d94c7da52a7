"""The names that layers had before diffusers renamed them. kohya, musubi, ComfyUI and LightX2V use these.

diffusers has converters for some, but they drop what they do not know, and none covers SD3 or Wan's norms. Names that
diffusers kept, as in Qwen-Image, need no entry. A test holds this table against diffusers' checkpoint converters.
"""

from collections.abc import Iterator

_QKV = "attn.to_q attn.to_k attn.to_v"
_ADDED_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"


def _inside(original: str, own: str, layers: dict[str, str]) -> dict[str, str]:
    return {original + name: " ".join(own + part for part in parts.split()) for name, parts in layers.items()}


def _flux(embedders: str, first: str, second: str) -> dict[str, str]:
    """What FLUX.1 and FLUX.2 share. `first` and `second` are the layers of a feed-forward."""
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
    } | _inside(
        "double_blocks.#.",
        "transformer_blocks.#.",
        {
            "img_attn.qkv": _QKV,
            "txt_attn.qkv": _ADDED_QKV,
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


FLUX = {
    **_flux("time_text_embed", "net.0.proj", "net.2"),
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "double_blocks.#.img_mod.lin": "transformer_blocks.#.norm1.linear",
    "double_blocks.#.txt_mod.lin": "transformer_blocks.#.norm1_context.linear",
    **_inside(
        "single_blocks.#.",
        "single_transformer_blocks.#.",
        {"linear1": f"{_QKV} proj_mlp", "linear2": "proj_out", "modulation.lin": "norm.linear"},
    ),
}

_XLABS = _inside(
    "double_blocks.#.processor.",
    "transformer_blocks.#.",
    {"qkv_lora1": _QKV, "qkv_lora2": _ADDED_QKV, "proj_lora1": "attn.to_out.0", "proj_lora2": "attn.to_add_out"},
)

FLUX_2 = {
    **_flux("time_guidance_embed", "linear_in", "linear_out"),
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
    "single_blocks.#.linear1": "single_transformer_blocks.#.attn.to_qkv_mlp_proj",
    "single_blocks.#.linear2": "single_transformer_blocks.#.attn.to_out",
}

SD3 = {
    "x_embedder.proj": "pos_embed.proj",
    "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
    "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
} | _inside(
    "joint_blocks.#.",
    "transformer_blocks.#.",
    {
        "x_block.attn.qkv": _QKV,
        "x_block.attn.proj": "attn.to_out.0",
        "x_block.attn.ln_q": "attn.norm_q",
        "x_block.attn.ln_k": "attn.norm_k",
        "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
        "x_block.attn2.proj": "attn2.to_out.0",
        "x_block.attn2.ln_q": "attn2.norm_q",
        "x_block.attn2.ln_k": "attn2.norm_k",
        "x_block.mlp.fc1": "ff.net.0.proj",
        "x_block.mlp.fc2": "ff.net.2",
        "x_block.adaLN_modulation.1": "norm1.linear",
        "context_block.attn.qkv": _ADDED_QKV,
        "context_block.attn.proj": "attn.to_add_out",
        "context_block.attn.ln_q": "attn.norm_added_q",
        "context_block.attn.ln_k": "attn.norm_added_k",
        "context_block.mlp.fc1": "ff_context.net.0.proj",
        "context_block.mlp.fc2": "ff_context.net.2",
        "context_block.adaLN_modulation.1": "norm1_context.linear",
    },
)

_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_WAN_IMAGE_ATTENTION = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_WAN_BLOCK = {
    **_inside("self_attn.", "attn1.", _WAN_ATTENTION),
    **_inside("cross_attn.", "attn2.", _WAN_ATTENTION | _WAN_IMAGE_ATTENTION),
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
}
WAN = {
    **_inside("blocks.#.", "blocks.#.", _WAN_BLOCK),
    **_inside("vace_blocks.#.", "vace_blocks.#.", _WAN_BLOCK | {"before_proj": "proj_in", "after_proj": "proj_out"}),
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    **_inside(
        "img_emb.proj.",
        "condition_embedder.image_embedder.",
        {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"},
    ),
}


def _sdxl() -> Iterator[tuple[str, str]]:
    """The attention blocks. Inside them the names are the same."""
    blocks = {"middle_block.1": "mid_block.attentions.0"}
    blocks |= {f"input_blocks.{n + 1}.1": f"down_blocks.{n // 3}.attentions.{n % 3}" for n in (3, 4, 6, 7)}
    blocks |= {f"output_blocks.{n}.1": f"up_blocks.{n // 3}.attentions.{n % 3}" for n in range(6)}
    attention = [f"attn{n}.{layer}" for n in (1, 2) for layer in ("to_q", "to_k", "to_v", "to_out.0")]
    layers = ["proj_in", "proj_out", *(f"transformer_blocks.#.{n}" for n in (*attention, "ff.net.0.proj", "ff.net.2"))]
    return ((f"{original}.{layer}", f"{own}.{layer}") for original, own in blocks.items() for layer in layers)


SDXL = dict(_sdxl())

# Each maps an original layer to the diffusers layers whose rows it stacks. "#" is a block's number.
FAMILIES = (FLUX, _XLABS, FLUX_2, SD3, WAN, SDXL)
