"""Builds the tiny Z-Image-Turbo."""

import json
from pathlib import Path

import diffusers
import torch
import transformers

from omni_sm_serve.tiny.autoregressive import byte_tokenizer
from omni_sm_serve.tiny.diffusion import adapter, image_vae
from omni_sm_serve.tiny.parts import ATTENTION, DECODER, ECHO, awaken, bare_adapter
from omni_sm_serve.tiny.sizes import TINY_SIZES_FILE


def z_image(out: Path) -> None:
    sizes: dict[str, object] = {
        "dim": 48,
        "n_layers": 2,
        "n_refiner_layers": 1,
        "n_heads": 3,
        "n_kv_heads": 3,
        "cap_feat_dim": 32,
    }
    sizes["axes_dims"] = [4, 6, 6]
    transformer = awaken(diffusers.ZImageTransformer2DModel(**sizes))
    for token in (transformer.x_pad_token, transformer.cap_pad_token):  # left uninitialised
        torch.nn.init.normal_(token)
    diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(),
        text_encoder=transformers.Qwen3ForCausalLM(
            transformers.Qwen3Config(**DECODER, head_dim=16, tie_word_embeddings=True)
        ),
        tokenizer=byte_tokenizer([], chat_template=ECHO),
        transformer=transformer,
    ).save_pretrained(out)
    (out / TINY_SIZES_FILE).write_text(json.dumps(sizes))
    adapter(out / "adapters" / "ink", transformer)
    every = (*ATTENTION, "to_out.0", "w1", "w2", "w3", "adaLN_modulation.0")
    bare_adapter(out / "adapters" / "toolkit.safetensors", transformer, every, "diffusion_model.")
