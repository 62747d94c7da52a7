"""Builds the tiny diffusion models: SD3, FLUX.2-klein, FLUX Kontext, Wan, OmniVoice and Stable Audio."""

import json
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_audio import StableAudioProjectionModel
from safetensors.torch import load, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

CHARS = string.ascii_lowercase + string.digits
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def t5_tokenizer(length: int = 512) -> Any:
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -1.0)] + [(c, -2.0) for c in CHARS]
    return transformers.T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=length)


def t5_sizes(width: int) -> dict[str, int]:
    return {"vocab_size": 64, "d_model": width, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}


def clip_tokenizer() -> Any:
    words = ["<|startoftext|>", "<|endoftext|>", *CHARS, *(c + "</w>" for c in CHARS)]
    return transformers.CLIPTokenizer(vocab={w: i for i, w in enumerate(words)}, merges=[], model_max_length=77)


def clip_config(width: int = 32) -> Any:
    return transformers.CLIPTextConfig(
        vocab_size=128,
        hidden_size=width,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        projection_dim=width,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )


def image_vae(blocks: Sequence[int] = (8, 8, 8, 8), layers: int = 1, groups: int = 4, attention: bool = False) -> Any:
    return diffusers.AutoencoderKL(
        block_out_channels=blocks,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        latent_channels=16,
        norm_num_groups=groups,
        layers_per_block=layers,
        use_quant_conv=False,
        use_post_quant_conv=False,
        shift_factor=0.06,
        scaling_factor=1.5,
        mid_block_add_attention=attention,
    )


def sd3(transformer: Any, vae: Any, clip_widths: tuple[int, int] = (32, 32), t5_width: int = 64) -> Any:
    first, second = (transformers.CLIPTextModelWithProjection(clip_config(w)) for w in clip_widths)
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=first,
        tokenizer=clip_tokenizer(),
        text_encoder_2=second,
        tokenizer_2=clip_tokenizer(),
        text_encoder_3=transformers.T5EncoderModel(transformers.T5Config(**t5_sizes(t5_width))),
        tokenizer_3=t5_tokenizer(),
    )


def adapter(
    folder: Path, transformer: Any, rank: int = 8, std: float = 0.5, targets: Sequence[str] = ("to_q", "to_k", "to_v")
) -> None:
    weights = {}
    for name, layer in transformer.named_modules():
        if isinstance(layer, torch.nn.Linear) and name.rpartition(".")[2] in targets:
            key, dtype = f"base_model.model.transformer.{name}", layer.weight.dtype
            weights[f"{key}.lora_A.weight"] = (torch.randn(rank, layer.in_features) * std).to(dtype)
            weights[f"{key}.lora_B.weight"] = (torch.randn(layer.out_features, rank) * std).to(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def image(out: Path) -> None:
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=32,
        patch_size=2,
        in_channels=16,
        out_channels=16,
        num_layers=2,
        joint_attention_dim=64,
        caption_projection_dim=32,
        pooled_projection_dim=64,
        pos_embed_max_size=96,
        qk_norm="rms_norm",
        **HEADS,
    )
    sd3(transformer, image_vae()).save_pretrained(out)
    for name in ("ink", "oil", "neon", "chalk"):
        adapter(out / "adapters" / name, transformer)


def flux2_klein(transformer: Any, vae: Any) -> Any:
    width = transformer.config.joint_attention_dim // 3  # the outputs of three layers, side by side
    encoder = transformers.Qwen3Config(
        vocab_size=300,
        hidden_size=width,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        text_encoder_out_layers=[1, 2, 3],
    )
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(vocab={c: i for i, c in enumerate(alphabet)}, merges=[])
    tokenizer.chat_template = "{{ messages[0].content }}"
    return diffusers.Flux2KleinPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae,
        text_encoder=transformers.Qwen3ForCausalLM(encoder),
        tokenizer=tokenizer,
        transformer=transformer,
        is_distilled=True,
    )


def klein(out: Path) -> None:
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=96,
        guidance_embeds=False,
        axes_dims_rope=(4,) * 4,
        **HEADS,
    )
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=4)
    flux2_klein(transformer, vae).save_pretrained(out)
    for name in ("ink", "oil", "neon", "chalk"):
        adapter(out / "adapters" / name, transformer, std=0.2, targets=("to_q", "to_k", "to_v", "to_qkv_mlp_proj"))


def edit(out: Path) -> None:
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=64,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
        **HEADS,
    )
    diffusers.FluxKontextPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=image_vae(),
        text_encoder=transformers.CLIPTextModel(clip_config()),
        tokenizer=clip_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**t5_sizes(32))),
        tokenizer_2=t5_tokenizer(),
        transformer=transformer,
    ).save_pretrained(out)
    # For this pipeline the engine's own loader cannot map to_q, to_k and to_v onto its fused layer.
    adapter(out / "adapters" / "sketch", transformer, targets=("proj_mlp", "to_add_out"))


def wan(out: Path, pipeline: Any, in_channels: int) -> None:
    transformer = diffusers.WanTransformer3DModel(
        in_channels=in_channels, out_channels=16, text_dim=32, freq_dim=32, ffn_dim=64, num_layers=2, **HEADS
    )
    save_wan(out, pipeline, transformer)
    adapter(out / "adapters" / "film", transformer)


def save_wan(out: Path, pipeline: Any, transformer: Any) -> None:
    """Saves a Wan pipeline that has this transformer, with a tiny text encoder and VAE."""
    pipeline(
        tokenizer=t5_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**t5_sizes(32))),
        transformer=transformer,
        vae=diffusers.AutoencoderKLWan(base_dim=4, z_dim=16, dim_mult=[1] * 4, num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    ).save_pretrained(out)


def video(out: Path) -> None:
    wan(out, diffusers.WanPipeline, 16)


def video_pair(out: Path) -> None:
    """Builds Wan 2.2, which has one expert for high noise and one for low."""
    video(out)
    config = diffusers.WanTransformer3DModel.load_config(out / "transformer")
    diffusers.WanTransformer3DModel.from_config(config).save_pretrained(out / "transformer_2")
    index = json.loads((out / "model_index.json").read_text())
    index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
    (out / "model_index.json").write_text(json.dumps(index))
    film = out / "adapters/film/adapter_model.safetensors"
    high = load(film.read_bytes())
    save_file(high | {key.replace(".transformer.", ".transformer_2."): -value for key, value in high.items()}, film)


def image_to_video(out: Path) -> None:
    wan(out, diffusers.WanImageToVideoPipeline, 16 + 4 + 16)  # noise, a mask, and the image's latents
    index = json.loads((out / "model_index.json").read_text())
    del index["transformer_2"]  # the engine looks for its weights even when the entry is null
    (out / "model_index.json").write_text(json.dumps(index))


def speech(out: Path) -> None:
    ratios = [8, 5, 4, 2, 3]
    codec = transformers.HiggsAudioV2TokenizerModel(
        transformers.HiggsAudioV2TokenizerConfig(
            target_bandwidths=[0.5, 1, 1.5, 2],
            codebook_dim=8,
            acoustic_model_config={
                "encoder_hidden_size": 2,
                "decoder_hidden_size": 64,
                "hidden_size": 16,
                "downsampling_ratios": ratios,
                "upsampling_ratios": ratios,
                "n_codebooks": 1,
                "codebook_size": 16,
            },
            semantic_model_config={
                "hidden_size": 16,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "intermediate_size": 16,
                "conv_dim": [8] * 7,
                "num_conv_pos_embeddings": 16,
                "num_conv_pos_embedding_groups": 2,
            },
        )
    )
    for name, buffer in codec.named_buffers():  # the default initialisation decodes to silence
        if name.endswith("codebook.embed"):
            buffer.normal_()
    for name, p in codec.named_parameters():
        if name.startswith(("acoustic_decoder", "fc2", "quantizer")) and p.dim() > 1 and "alpha" not in name:
            torch.nn.init.normal_(p, std=0.5 / p[0].numel() ** 0.5)
    codec.save_pretrained(out / "audio_tokenizer")
    llm = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 64,
        "vocab_size": 1025,
        "head_dim": 16,
    }
    (out / "config.json").write_text(
        json.dumps(
            {
                "model_type": "omnivoice",
                "architectures": ["OmniVoice"],
                "num_step": 2,
                "enable_cuda_graph": False,
                "llm_config": llm,
            }
        )
    )
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(out / "tokenizer.json"))
    shapes = {
        "self_attn.q_proj": (32, 32),
        "self_attn.k_proj": (16, 32),
        "self_attn.v_proj": (16, 32),
        "self_attn.o_proj": (32, 32),
        "mlp.gate_proj": (64, 32),
        "mlp.up_proj": (64, 32),
        "mlp.down_proj": (32, 64),
    }
    save_file(
        {
            "llm.embed_tokens.weight": torch.randn(1025, 32),
            "llm.norm.weight": torch.ones(32),
            "audio_embeddings.weight": torch.randn(8200, 32),
            "audio_heads.weight": torch.randn(8200, 32) * 0.2,
            **{f"llm.layers.0.{k}.weight": torch.randn(s) * 0.2 for k, s in shapes.items()},
        },
        out / "model.safetensors",
    )
    # The packaged deploy file asks for the executor "mp", whose worker opens a CUDA stream.
    stage = {
        "stage_id": 0,
        "devices": "0",
        "enforce_eager": True,
        "distributed_executor_backend": "uni",
        "dtype": "float32",
    }
    deploy = {"pipeline": "omnivoice", "async_chunk": False, "stages": [stage]}
    (out / "deploy.yaml").write_text(json.dumps(deploy))


def audio(out: Path) -> None:
    diffusers.StableAudioPipeline(
        vae=diffusers.AutoencoderOobleck(
            encoder_hidden_size=8,
            downsampling_ratios=[2, 4, 4, 8, 8],
            channel_multiples=[1] * 5,
            decoder_channels=4,
            decoder_input_channels=4,
            audio_channels=2,
            sampling_rate=44100,
        ),
        text_encoder=transformers.T5EncoderModel(transformers.T5Config(**t5_sizes(32))),
        tokenizer=t5_tokenizer(128),
        projection_model=StableAudioProjectionModel(
            text_encoder_dim=32, conditioning_dim=32, min_value=0, max_value=512
        ),
        transformer=diffusers.StableAudioDiTModel(
            sample_size=128,
            in_channels=4,
            out_channels=4,
            num_layers=1,
            num_key_value_attention_heads=1,
            cross_attention_dim=32,
            time_proj_dim=16,
            global_states_input_dim=64,
            cross_attention_input_dim=32,
            **HEADS,
        ),
        scheduler=diffusers.CosineDPMSolverMultistepScheduler(),
    ).save_pretrained(out)
