"""python -m benchmarks.full_size_model DIR [sd3|klein]: a real model's transformer and VAE with random weights.

Needs CUDA. It costs a GPU what SD3.5-medium or FLUX.2-klein-4B does, except for the text encoders, which have their
width but few layers.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch

from omni_sm_serve.tiny import diffusion


def sd3() -> Any:
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=128,
        in_channels=16,
        out_channels=16,
        num_layers=24,
        num_attention_heads=24,
        attention_head_dim=64,
        joint_attention_dim=4096,
        caption_projection_dim=1536,
        pooled_projection_dim=2048,
        pos_embed_max_size=384,
        qk_norm="rms_norm",
        dual_attention_layers=tuple(range(13)),
    ).bfloat16()
    vae = diffusion.image_vae(blocks=(128, 256, 512, 512), layers=2, groups=32, attention=True)
    return diffusion.sd3(transformer, vae, clip_widths=(768, 1280), t5_width=4096)


def klein() -> Any:
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=5, num_single_layers=20, num_attention_heads=24, joint_attention_dim=7680, guidance_embeds=False
    ).bfloat16()
    return diffusion.flux2_klein(transformer, diffusers.AutoencoderKLFlux2()).to(torch.bfloat16)


# The builder, the spread of the adapters' values, their layers, and the layers that a newcomer adds.
MODELS = {
    "sd3": (sd3, 0.05, "to_q to_k to_v add_q_proj add_k_proj add_v_proj", "to_add_out proj"),
    "klein": (klein, 0.03, "to_q to_k to_v to_qkv_mlp_proj", "add_q_proj add_k_proj add_v_proj to_out linear_in"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("model", nargs="?", choices=MODELS, default="sd3")
    options = parser.parse_args()
    build, std, layers, more = MODELS[options.model]
    torch.manual_seed(0)
    with torch.device("cuda"):
        pipeline = build()
        pipeline.save_pretrained(options.dir)
        for name in ("ink", "oil", "neon", "chalk"):
            diffusion.adapter(options.dir / "adapters" / name, pipeline.transformer, 64, std, layers.split())
        diffusion.adapter(options.dir / "newcomer", pipeline.transformer, 128, std, f"{layers} {more}".split())
    for index in range(16):  # to a server, each is an adapter of its own
        shutil.copytree(options.dir / "adapters" / "ink", options.dir / "crowd" / str(index))


if __name__ == "__main__":
    main()
