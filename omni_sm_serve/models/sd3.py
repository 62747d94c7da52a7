"""Stable Diffusion 3 and 3.5 make images from text."""

from typing import Any

from omni_sm_serve.models.family import (
    ADDED_QKV,
    QKV,
    USUAL_SPEEDUPS,
    Family,
    Guidance,
    Preset,
    Traits,
    nested,
    sampling_fields_but,
)

LAYERS = {
    "x_embedder.proj": "pos_embed.proj",
    "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
    "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
} | nested(
    "joint_blocks.#.",
    "transformer_blocks.#.",
    {
        "x_block.attn.qkv": QKV,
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
        "context_block.attn.qkv": ADDED_QKV,
        "context_block.attn.proj": "attn.to_add_out",
        "context_block.attn.ln_q": "attn.norm_added_q",
        "context_block.attn.ln_k": "attn.norm_added_k",
        "context_block.mlp.fc1": "ff_context.net.0.proj",
        "context_block.mlp.fc2": "ff_context.net.2",
        "context_block.adaLN_modulation.1": "norm1_context.linear",
    },
)


def _read_pipeline(pipeline: Any) -> dict[str, Any]:
    return {"size_multiple": pipeline.vae_scale_factor * pipeline.patch_size, "rounds_size": False}


FAMILY = Family(
    "sd3",
    presets={
        "sd3.5-medium": Preset(
            "stabilityai/stable-diffusion-3.5-medium", "image", "ml.g6.xlarge", {"SM_VLLM_ENABLE_LORA": "true"}
        )
    },
    pipelines={
        # In a batch it repeats the noise for each output, and not the prompts.
        "StableDiffusion3Pipeline": Traits(
            image_input="never",
            guidance=Guidance(usual=1),
            unread_fields=sampling_fields_but("guidance_scale"),
            batches_several_outputs=False,
            speedups=(*USUAL_SPEEDUPS, "image bytes"),
        )
    },
    read_pipeline=_read_pipeline,
    distilled={r"stable.diffusion.3\.5.large.turbo": {"num_inference_steps": 4, "guidance_scale": 0.0}},
    original_layer_names=(LAYERS,),
    redundant_files=("sd3*_medium.safetensors", "sd3*_large.safetensors", "sd3*_turbo.safetensors", "text_encoders/*"),
)
