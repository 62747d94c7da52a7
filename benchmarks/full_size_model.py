"""python -m benchmarks.full_size_model DIR [NAME]: a real model's architecture with random weights. Needs CUDA.

It costs a GPU what that model does. In `sd3` (SD3.5-medium) and `klein` (FLUX.2-klein-4B) the text encoders have their
width but few layers. They are whole in `sd3-whole`, `audio` (Stable Audio Open), `wan` and `vace` (both Wan2.1 1.3B).
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from omni_sm_serve.tiny import diffusion

T5_XXL = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
T5_XXL |= {"feed_forward_proj": "gated-gelu", "vocab_size": 32128}
WAN = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}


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


def sd3_whole() -> Any:
    def clip(width: int, depth: int) -> Any:
        config = diffusion.clip_config(width)
        config.update({"num_hidden_layers": depth, "intermediate_size": 4 * width, "num_attention_heads": width // 64})
        return transformers.CLIPTextModelWithProjection(config)

    pipeline, t5 = sd3(), transformers.T5EncoderModel(transformers.T5Config(**T5_XXL))
    pipeline.register_modules(text_encoder=clip(768, 12), text_encoder_2=clip(1280, 32), text_encoder_3=t5)
    return pipeline.to(torch.bfloat16)


def audio() -> Any:
    t5_base = transformers.T5Config(d_model=768, d_kv=64, d_ff=3072, num_layers=12, num_heads=12)
    return diffusers.StableAudioPipeline(
        diffusers.AutoencoderOobleck(),
        transformers.T5EncoderModel(t5_base),
        diffusion.StableAudioProjectionModel(768, 768, 0, 512),
        diffusion.t5_tokenizer(128),
        diffusers.StableAudioDiTModel(),
        diffusers.CosineDPMSolverMultistepScheduler(),
    ).to(torch.bfloat16)


def wan() -> Any:
    return _wan(diffusers.WanPipeline, diffusers.WanTransformer3DModel(**WAN))


def vace() -> Any:
    return _wan(diffusers.WanVACEPipeline, diffusers.WanVACETransformer3DModel(**WAN, vace_layers=[*range(0, 30, 2)]))


def _wan(kind: Any, transformer: Any) -> Any:
    return kind(
        tokenizer=diffusion.t5_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**T5_XXL)),
        transformer=transformer,
        vae=diffusers.AutoencoderKLWan(),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    ).to(torch.bfloat16)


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
MODELS["sd3-whole"] = (sd3_whole, *MODELS["sd3"][1:])
WITHOUT_ADAPTERS = {"audio": audio, "wan": wan, "vace": vace}


def add_adapters(folder: Path, transformer: Any, std: float, layers: str, more: str) -> None:
    for name in ("ink", "oil", "neon", "chalk"):
        diffusion.adapter(folder / "adapters" / name, transformer, 64, std, layers.split())
    diffusion.adapter(folder / "newcomer", transformer, 128, std, f"{layers} {more}".split())
    for index in range(16):  # to a server, each is an adapter of its own
        shutil.copytree(folder / "adapters" / "ink", folder / "crowd" / str(index))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("model", nargs="?", choices=[*MODELS, *WITHOUT_ADAPTERS], default="sd3")
    options = parser.parse_args()
    build, *adapters = MODELS.get(options.model) or (WITHOUT_ADAPTERS[options.model],)
    torch.manual_seed(0)
    with torch.device("cuda"):
        pipeline = build()
        pipeline.save_pretrained(options.dir)
        if adapters:
            add_adapters(options.dir, pipeline.transformer, *adapters)
    if options.model == "vace":  # Wan2.1's index is older than the second expert, which the engine would look for
        index = json.loads((options.dir / "model_index.json").read_text())
        del index["transformer_2"], index["boundary_ratio"]
        (options.dir / "model_index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    main()
