"""python -m benchmarks.full_size_model DIR: SD3.5-medium's transformer and VAE with random weights. Needs CUDA.

It costs a GPU what the trained model does, except for the text encoders, which have their width but few layers.
"""

import sys
from pathlib import Path

import diffusers
import torch

from omni_sm_serve.tiny import diffusion

ATTENTION = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")


def main(out: Path) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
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
        diffusion.sd3(transformer, vae, clip_widths=(768, 1280), t5_width=4096).save_pretrained(out)
    for name in ("ink", "oil", "neon", "chalk"):
        diffusion.adapter(out / "adapters" / name, transformer, rank=64, std=0.05, targets=ATTENTION)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
