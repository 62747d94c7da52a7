"""Builds the tiny ERNIE-Image-Turbo, with its prompt enhancer."""

from pathlib import Path

import diffusers
import torch
import transformers

from omni_sm_serve.tiny.autoregressive import byte_tokenizer
from omni_sm_serve.tiny.diffusion import adapter
from omni_sm_serve.tiny.parts import ATTENTION, DECODER, ECHO, VISION, awaken, bare_adapter


def ernie(out: Path) -> None:
    transformer = awaken(
        diffusers.ErnieImageTransformer2DModel(
            hidden_size=32,
            num_attention_heads=2,
            num_layers=2,
            ffn_hidden_size=64,
            text_in_dim=48,
            rope_axes_dim=(4, 6, 6),
        )
    )
    text = DECODER | {"hidden_size": 48, "head_dim": 16, "pad_token_id": 0}
    encoder = transformers.Mistral3Config(
        text_config=text | {"model_type": "ministral3"},
        vision_config=VISION | {"model_type": "pixtral", "head_dim": 16},
    )
    enhancer = transformers.Ministral3ForCausalLM(transformers.Ministral3Config(**text))
    with torch.no_grad():  # a few printable characters, and then the end
        enhancer.lm_head.weight[94:] = 0
    diffusers.ErnieImagePipeline(
        transformer=transformer,
        vae=diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=4, mid_block_add_attention=False),
        text_encoder=transformers.Mistral3Model(encoder),
        tokenizer=byte_tokenizer([], model_max_length=2048),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=4.0),
        pe=enhancer,
        pe_tokenizer=byte_tokenizer([], chat_template=ECHO, eos_token="a"),
    ).save_pretrained(out)
    adapter(out / "adapters" / "ink", transformer)
    every = (*ATTENTION, "to_out.0", "gate_proj", "up_proj", "linear_fc2")
    bare_adapter(out / "adapters" / "toolkit.safetensors", transformer, every, "diffusion_model.")
