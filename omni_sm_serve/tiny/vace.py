"""Builds the tiny Wan2.1 VACE."""

import json
from pathlib import Path

import diffusers
import transformers

from omni_sm_serve.tiny.diffusion import HEADS, adapter, t5_sizes, t5_tokenizer


def vace(out: Path) -> None:
    transformer = diffusers.WanVACETransformer3DModel(
        text_dim=32, freq_dim=32, ffn_dim=64, num_layers=2, vace_layers=[0, 1], **HEADS
    )
    diffusers.WanVACEPipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**t5_sizes(32))),
        transformer=transformer,
        vae=diffusers.AutoencoderKLWan(base_dim=4, z_dim=16, dim_mult=[1] * 4, num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    ).save_pretrained(out)
    index = json.loads((out / "model_index.json").read_text())
    for name in ("transformer_2", "boundary_ratio"):  # Wan2.1's index is older than these
        del index[name]
    (out / "model_index.json").write_text(json.dumps(index))
    adapter(out / "adapters" / "film", transformer)  # for both `blocks` and `vace_blocks`
