"""Wan 2.1 and 2.2 make video from text, an image, speech or, with VACE, references."""

from dataclasses import replace
from typing import Any

from omni_sm_serve.models.family import (
    FIXED_BY_DMD2,
    USUAL_SPEEDUPS,
    Family,
    Guidance,
    Preset,
    Traits,
    nested,
    sampling_fields_but,
)

_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_IMAGE_ATTENTION = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_BLOCK = {
    **nested("self_attn.", "attn1.", _ATTENTION),
    **nested("cross_attn.", "attn2.", _ATTENTION | _IMAGE_ATTENTION),
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
}
LAYERS = {
    **nested("blocks.#.", "blocks.#.", _BLOCK),
    **nested("vace_blocks.#.", "vace_blocks.#.", _BLOCK | {"before_proj": "proj_in", "after_proj": "proj_out"}),
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    **nested(
        "img_emb.proj.",
        "condition_embedder.image_embedder.",
        {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"},
    ),
}
# Only Wan 2.1's I2V reads an image encoder, through these. LightX2V's low-noise adapter for 2.2 still has them.
_IMAGE_ENCODER_LAYERS = {
    name: "blocks.0.attn2.to_k"
    for original, own in LAYERS.items()
    if original.startswith("img_emb.") or original.endswith("_img")
    for name in (original, own)
}


_OF_OTHER_MODELS = ("aspect_ratio", "short_edge", "start_time_seconds", "generate_sound", "sound_duration")
_VIDEO = Traits(
    most_images=1,
    reads_video=False,
    image_fit="crop",
    usual_frames=81,
    guidance=Guidance(usual=4),
    unread_fields=(
        *_OF_OTHER_MODELS,
        *sampling_fields_but("guidance_scale", "guidance_scale_2", "flow_shift", "boundary_ratio"),
    ),
    chat_obstacle="A chat reply cannot hold this model's video.",
    speedups=(*USUAL_SPEEDUPS, "unpadded text", "fused video decoder", "kept memory", "video bytes"),
)
_VACE = replace(
    _VIDEO,
    most_images=None,
    reads_video=True,
    image_fit=None,
    guidance=Guidance(usual=5),
    unread_fields=(*_OF_OTHER_MODELS, *sampling_fields_but("guidance_scale", "boundary_ratio")),
)
_DMD2 = replace(_VIDEO, guidance=None, unread_fields=(*_VIDEO.unread_fields, *FIXED_BY_DMD2))
_SPEECH = Traits(image_input="needed", chooses_length=True, chat_obstacle=_VIDEO.chat_obstacle)


def _read_pipeline(pipeline: Any) -> dict[str, Any]:
    name = type(pipeline).__name__
    if name not in ("Wan22Pipeline", "Wan22I2VPipeline", "Wan22VACEPipeline"):
        return {}
    # Of the checkpoints that Wan22Pipeline loads, only those for both text and image (TI2V) read an image.
    text_only = {"image_input": "never"} if name == "Wan22Pipeline" and not pipeline.expand_timesteps else {}
    multiples = {
        "size_multiple": pipeline.vae_scale_factor_spatial * 2,
        "frame_multiple": pipeline.vae_scale_factor_temporal,
    }
    is_vace = name == "Wan22VACEPipeline"
    # A configured boundary outranks a request's. Without a second expert, only Wan22Pipeline still has two stages.
    unread: tuple[str, ...] = () if pipeline.boundary_ratio is None else ("boundary_ratio",)
    if name != "Wan22Pipeline" and pipeline.transformer_2 is None:
        unread = ("guidance_scale_2", "boundary_ratio")
    return multiples | text_only | {"takes_conditions": is_vace, "unread_fields": unread}


FAMILY = Family(
    "wan",
    presets={
        "wan2.1-t2v": Preset("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "video", "ml.g6e.xlarge"),
        "wan2.1-vace": Preset("Wan-AI/Wan2.1-VACE-1.3B-diffusers", "video", "ml.g6e.xlarge"),
        "wan2.2-i2v": Preset(
            "Wan-AI/Wan2.2-I2V-A14B-Diffusers", "video", "ml.g6e.12xlarge", {"SM_VLLM_ENABLE_CPU_OFFLOAD": "true"}
        ),
    },
    pipelines={
        "WanS2VPipeline": _SPEECH,
        "WanImageToVideoPipeline": replace(_VIDEO, image_input="needed", guidance=Guidance(usual=5)),
        "WanI2VDMD2Pipeline": replace(_DMD2, image_input="needed"),
        "WanT2VDMD2Pipeline": replace(_DMD2, image_input="never"),
        "WanVACEPipeline": _VACE,
        "Wan*": _VIDEO,
        "CausVidWan*": Traits(image_input="never"),
    },
    engine_names={
        "Wan22S2VPipeline": "WanS2VPipeline",
        "Wan22I2VPipeline": "WanImageToVideoPipeline",
        "Wan22VACEPipeline": "WanVACEPipeline",
    },
    read_pipeline=_read_pipeline,
    original_layer_names=(LAYERS,),
    optional_layers=_IMAGE_ENCODER_LAYERS,
    file_name_tags=("wan", "t2v", "i2v", "14b", "lightx2v", "lightning"),
    # Helios has the same blocks.
    renamed_layers={
        r"\.ffn\.net\.0\.proj$": {"ffn.net.0": "ffn.net_0", "ffn.net.2": "ffn.net_2", "to_out.0": "to_out"}
    },
)
