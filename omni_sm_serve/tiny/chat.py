"""Builds the tiny chat models: Qwen2.5-Omni with its three stages, and a text model that takes adapters."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from safetensors.torch import save_file

from omni_sm_serve.tiny.autoregressive import byte_tokenizer, packaged_deploy_file

MEDIA_TOKENS = {
    "image_token": "<|IMAGE|>", "audio_token": "<|AUDIO|>", "video_token": "<|VIDEO|>",
    "vision_bos_token": "<|vision_bos|>", "vision_eos_token": "<|vision_eos|>",
    "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>",
}  # fmt: skip
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% else %}<|vision_bos|><|{{ part.type | upper }}|><|vision_eos|>{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}"
)
LAYER: dict[str, object] = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "initializer_range": 0.2,
}
LAYER |= {"num_attention_heads": 2, "num_key_value_heads": 1}
PRINTABLE = 94  # the tokenizer's first ids


def configuration(ids: Callable[[str], int]) -> Any:
    layer = LAYER | {"max_position_embeddings": 4096}
    layer["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}
    media = {f"{kind}_token_index": ids(f"<|{kind.upper()}|>") for kind in ("audio", "image", "video")}
    for kind in ("audio", "vision"):
        media |= {f"{kind}_start_token_id": ids(f"<|{kind}_bos|>"), f"{kind}_end_token_id": ids(f"<|{kind}_eos|>")}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64, "d_model": 32, "output_dim": 32}
    dit: dict[str, object] = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 16,
        "emb_dim": 16,
    }
    dit |= {"enc_dim": 16, "enc_channels": [8, 8, 8, 8, 24], "enc_attention_channels": 8, "enc_se_channels": 8}
    return transformers.Qwen2_5OmniConfig(
        architectures=["Qwen2_5OmniModel"],
        dtype="bfloat16",
        thinker_config=media | {  # the vocabulary keeps its real size: the talker has fixed ids near its end
            "text_config": layer | {"tie_word_embeddings": False},
            "vision_config": vision | {"fullatt_block_indexes": [0], "tokens_per_second": 25},
            "audio_config": audio,
        },
        talker_config=media | layer | {"embedding_size": 32, "head_dim": 16},
        token2wav_config={"dit_config": dit, "bigvgan_config": {"upsample_initial_channel": 64}},
    )  # fmt: skip


def deploy() -> dict[str, Any]:
    config = packaged_deploy_file("qwen2_5_omni")
    for stage in config["stages"]:
        stage |= {"devices": "0", "async_scheduling": False, "max_model_len": 4096, "max_num_batched_tokens": 4096}
        stage["default_sampling_params"]["max_tokens"] = 16
    config["stages"][2]["dtype"] = "float32"  # to match the voices' tensors
    return config


def adapter(out: Path) -> None:
    out.mkdir(parents=True)
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    weights = {f"{layer}.lora_A.weight": torch.randn(8, 32), f"{layer}.lora_B.weight": torch.randn(32, 8)}
    save_file(weights, out / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (out / "adapter_config.json").write_text(json.dumps(config))


def omni(out: Path) -> None:
    tokenizer = byte_tokenizer([], extra_special_tokens=MEDIA_TOKENS)
    transformers.Qwen2_5OmniProcessor(
        transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor(),
        transformers.WhisperFeatureExtractor(feature_size=128), tokenizer, chat_template=TEMPLATE,
    ).save_pretrained(out)  # fmt: skip
    config = configuration(tokenizer.convert_tokens_to_ids)
    config.save_pretrained(out)
    model = transformers.Qwen2_5OmniForConditionalGeneration(config)
    weights = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    weights["thinker.lm_head.weight"][:PRINTABLE].normal_()
    weights["thinker.lm_head.weight"][PRINTABLE:] = 0
    save_file(weights, out / "model.safetensors")
    voice = {"cond": torch.randn(1, 192), "ref_mel": torch.randn(1, 30, 80)}
    torch.save({"Chelsie": voice}, out / "spk_dict.pt")
    (out / "deploy.yaml").write_text(yaml.safe_dump(deploy()))


def text(out: Path) -> None:
    """Builds a text model with Audex's decoder as the thinker stage. Unlike Qwen2.5-Omni, it takes adapters."""
    byte_tokenizer([], chat_template=TEMPLATE).save_pretrained(out)
    config = transformers.LlamaConfig(vocab_size=320, hidden_act="relu2", norm_eps=1e-5, **LAYER)
    weights = {n: w for n, w in transformers.LlamaForCausalLM(config).state_dict().items() if "gate_proj" not in n}
    weights["lm_head.weight"][PRINTABLE:] = 0
    save_file(weights, out / "model.safetensors")
    config.update({"architectures": ["NemotronDenseForCausalLM"], "max_position_embeddings": 4096})
    config.save_pretrained(out)
    stages = deploy()
    thinker = stages["stages"][0] | {"model_arch": config.architectures[0], "hf_config_name": None}
    stages |= {"pipeline": "qwen2_5_omni_thinker_only", "stages": [thinker | {"dtype": "float32", "max_num_seqs": 16}]}
    (out / "deploy.yaml").write_text(yaml.safe_dump(stages))
    adapter(out / "adapters" / "pirate")
