"""Builds the tiny Wan2.1 VACE."""

import json
from pathlib import Path

import diffusers

from omni_sm_serve.tiny.diffusion import HEADS, adapter, save_wan


def vace(out: Path) -> None:
    transformer = diffusers.WanVACETransformer3DModel(
        text_dim=32, freq_dim=32, ffn_dim=64, num_layers=2, vace_layers=[0, 1], **HEADS
    )
    save_wan(out, diffusers.WanVACEPipeline, transformer)
    index = json.loads((out / "model_index.json").read_text())
    for name in ("transformer_2", "boundary_ratio"):  # Wan2.1's index is older than these
        del index[name]
    (out / "model_index.json").write_text(json.dumps(index))
    adapter(out / "adapters" / "film", transformer)  # for both `blocks` and `vace_blocks`
