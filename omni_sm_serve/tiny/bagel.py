"""Builds the tiny BAGEL-7B-MoT, in the layout of its repository and with its two stages."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from safetensors.torch import save_file
from vllm_omni.diffusion.models.bagel.autoencoder import AutoEncoder
from vllm_omni.diffusion.models.bagel.pipeline_bagel import default_ae_params

from omni_sm_serve.tiny.autoregressive import byte_tokenizer, packaged_deploy_file
from omni_sm_serve.tiny.parts import CHAT, DECODER, VISION
from omni_sm_serve.tiny.sizes import TINY_SIZES_FILE

_SIDE, _WIDTH = 4, 32
_LATENT_SIDE = 64  # the real config says 32, and its weights have 64
_VIT = VISION | {"model_type": "siglip_vision_model", "image_size": 14 * _SIDE, "patch_size": 14, "num_channels": 3}
_VAE = {"ch": 32, "ch_mult": [1, 1, 1, 1], "num_res_blocks": 1}


def bagel(out: Path) -> None:
    _write_configs(out)
    files = {"ema": _weights(), "ae": AutoEncoder(dataclasses.replace(default_ae_params(), **_VAE)).state_dict()}
    for file, tensors in files.items():
        save_file({name: t.bfloat16().contiguous() for name, t in tensors.items()}, out / f"{file}.safetensors")
    index = {name: f"{file}.safetensors" for file, tensors in files.items() for name in tensors}
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    (out / TINY_SIZES_FILE).write_text(json.dumps(_VAE))
    (out / "deploy.yaml").write_text(yaml.safe_dump(_deploy()))
    _adapter(out / "styles" / "checkpoint-names", "language_model.model")
    _adapter(out / "styles" / "engine-names", "transformer")


def _write_configs(out: Path) -> None:
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|fim_middle|>"]
    tokenizer = byte_tokenizer(marks, chat_template=CHAT)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(out)
    llm: dict[str, Any] = DECODER | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "qk_norm": True}
    llm |= {"rope_theta": 1e6, "tie_word_embeddings": False, "max_position_embeddings": 8192, "hidden_act": "silu"}
    llm |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "rms_norm_eps": 1e-6}
    config = {
        "architectures": ["BagelForConditionalGeneration"],
        "model_type": "bagel",
        "llm_config": llm,
        "vit_config": _VIT,
        "vae_config": {"z_channels": 16, "downsample": 8},
        "max_latent_size": 32,
        "vit_max_num_patch_per_side": _SIDE,
        "dtype": "bfloat16",
    }
    for name, content in {"config": config, "llm_config": llm, "vit_config": _VIT}.items():
        (out / f"{name}.json").write_text(json.dumps(content))
    transformers.SiglipImageProcessor(size={"height": 14 * _SIDE, "width": 14 * _SIDE}).save_pretrained(out)


def _decoder() -> dict[str, Any]:
    weights: dict[str, Any] = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**DECODER)).state_dict()
    norms = (f"model.layers.{n}.self_attn.{x}_norm.weight" for n in range(2) for x in "qk")
    return weights | {name: torch.ones(16) for name in norms}


def _weights() -> dict[str, Any]:
    weights = {f"language_model.{name}": tensor for name, tensor in _decoder().items()}
    weights["language_model.lm_head.weight"][94:] = 0  # it writes printable characters
    for name, tensor in _decoder().items():  # the second expert, which draws
        twin, count = re.subn(r"(\.mlp|attn\.[qkvo]_proj|norm)\.", r"\1_moe_gen.", name)
        if count:
            weights[f"language_model.{twin}"] = tensor
    eyes = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**_VIT, vision_use_head=False))
    for name, tensor in eyes.state_dict().items():
        flat = tensor.flatten(1) if "patch_embedding.weight" in name else tensor
        weights[f"vit_model.vision_model.{name.removeprefix('vision_model.')}"] = flat
    linears = {"connector.fc1": (_WIDTH, _WIDTH), "connector.fc2": (_WIDTH, _WIDTH), "vae2llm": (64, _WIDTH)}
    linears |= {"llm2vae": (_WIDTH, 64), "time_embedder.mlp.0": (256, _WIDTH), "time_embedder.mlp.2": (_WIDTH, _WIDTH)}
    for name, sizes in linears.items():
        weights |= torch.nn.Linear(*sizes).state_dict(prefix=f"{name}.")
    weights["latent_pos_embed.pos_embed"] = torch.randn(_LATENT_SIDE**2, _WIDTH)
    weights["vit_pos_embed.pos_embed"] = torch.randn(_SIDE**2, _WIDTH)
    return weights


def _deploy() -> dict[str, Any]:
    deploy = packaged_deploy_file("bagel")
    del deploy["connectors"]["rdma_connector"]
    thinker = deploy["stages"][0]
    thinker |= {"async_scheduling": False, "enforce_eager": True, "max_model_len": 8192, "max_num_batched_tokens": 8192}
    thinker["default_sampling_params"]["max_tokens"] = 16
    return deploy


def _adapter(folder: Path, decoder: str) -> None:
    """Writes an adapter for one layer of the expert that draws, with `decoder` as the name of the language model."""
    layer = f"base_model.model.{decoder}.layers.0.mlp_moe_gen.down_proj"
    folder.mkdir(parents=True)
    torch.manual_seed(0)  # the same change under either name
    pair = {f"{layer}.lora_A.weight": torch.randn(8, 64), f"{layer}.lora_B.weight": torch.randn(_WIDTH, 8)}
    save_file(pair, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
