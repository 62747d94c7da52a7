"""Builds the tiny Qwen-Image and Qwen-Image-Edit."""

from pathlib import Path
from typing import Any

import diffusers
import transformers

from omni_sm_serve.tiny.autoregressive import byte_tokenizer
from omni_sm_serve.tiny.diffusion import HEADS, adapter
from omni_sm_serve.tiny.parts import ATTENTION, DECODER, bare_adapter

_MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def generate(out: Path) -> None:
    """Builds Qwen-Image. Its `distill/lightning.safetensors` is a LoRA with alphas and no prefix."""
    _build(out, diffusers.QwenImagePipeline)


def edit(out: Path) -> None:
    """Builds Qwen-Image-Edit, whose text encoder also sees the image."""
    pixels = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
    processor = transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=pixels),
        tokenizer=byte_tokenizer([*_MARKS.values()]),
        video_processor=transformers.Qwen2VLVideoProcessor(),
    )
    _build(out, diffusers.QwenImageEditPipeline, processor=processor)


def _build(out: Path, pipeline: Any, **more: Any) -> None:
    tokenizer = byte_tokenizer([*_MARKS.values()])
    transformer = diffusers.QwenImageTransformer2DModel(
        num_layers=2, joint_attention_dim=32, axes_dims_rope=(4, 6, 6), **HEADS
    )
    encoder = transformers.Qwen2_5_VLConfig(
        text_config=DECODER
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32},
        **{name: tokenizer.convert_tokens_to_ids(mark) for name, mark in _MARKS.items()},
    )
    pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=4, z_dim=16, dim_mult=[1] * 4, num_res_blocks=1),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        tokenizer=tokenizer,
        transformer=transformer,
        **more,
    ).save_pretrained(out)
    every = (*ATTENTION, "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "net.0.proj", "net.2")
    bare_adapter(out / "distill" / "lightning.safetensors", transformer, every, kohya=True)
    adapter(out / "adapters" / "ink", transformer)
    modulated = (*every, "img_mod.1", "txt_mod.1")
    bare_adapter(out / "adapters" / "toolkit.safetensors", transformer, modulated, "diffusion_model.")
