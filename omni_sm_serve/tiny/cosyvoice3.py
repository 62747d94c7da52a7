"""Builds the tiny Fun-CosyVoice3. Building it needs `onnx`, and serving it `s3tokenizer`."""

import json
from pathlib import Path
from unittest import mock

import onnx.numpy_helper
import onnx.parser
import torch
import transformers
import yaml
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm_omni.diffusion.models.cosyvoice3_audio import cosyvoice3_dit
from vllm_omni.model_executor.models.cosyvoice3.cosyvoice3_code2wav import CosyVoice3Code2Wav
from vllm_omni.transformers_utils.configs.cosyvoice3 import CosyVoice3Config

from omni_sm_serve.tiny.autoregressive import byte_tokenizer, packaged_deploy_file
from omni_sm_serve.tiny.parts import CHAT, DECODER
from omni_sm_serve.tiny.sizes import TINY_SIZES_KEY, overlay

_SIZES = {
    **dict.fromkeys(("hidden_size", "llm_input_size", "llm_output_size"), 32),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 2),
    "llm": {"llm_input_size": 32, "llm_output_size": 32},
    "flow": {
        "pre_lookahead_layer": {"channels": 32},
        "decoder": {"estimator": {"dim": 32, "depth": 1, "heads": 2, "dim_head": 16}},
    },
    "hift": {"base_channels": 16, "f0_predictor": {"cond_channels": 16}},
}


def cosyvoice3(out: Path) -> None:
    """Builds a model that stops near its least length, two speech tokens for each byte of text."""
    (out / "config.json").write_text(json.dumps({TINY_SIZES_KEY: _SIZES}))  # the real one is empty
    # Beside another request's prompt, speech tokens are looked up in the text's table too, so it must hold them.
    qwen = transformers.Qwen2Config(**DECODER | {"vocab_size": 8192}, architectures=["Qwen2ForCausalLM"])
    qwen.save_pretrained(out / "CosyVoice-BlankEN")
    byte_tokenizer([], chat_template=CHAT).save_pretrained(out / "CosyVoice-BlankEN")
    talker = transformers.Qwen2Model(qwen).state_dict(prefix="llm.model.model.")
    talker |= {"speech_embedding.weight": torch.randn(6761, 32), "llm_decoder.weight": torch.randn(6761, 32) * 0.2}
    torch.save(talker, out / "llm.pt")
    config = CosyVoice3Config()
    overlay(vars(config), _SIZES)
    with (
        set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))),
        mock.patch.object(cosyvoice3_dit, "DiffusionAttention"),  # it has no weights, and needs a known platform
    ):
        code2wav = CosyVoice3Code2Wav(config)
    torch.save(code2wav.flow_model.state_dict(), out / "flow.pt")
    torch.save(code2wav.hift.state_dict(), out / "hift.pt")
    _speaker_encoder(out / "campplus.onnx")
    (out / "speech_tokenizer_v3.onnx").touch()  # the engine never reads it; `serve` knows the model by it
    deploy = packaged_deploy_file("cosyvoice3")
    for stage in deploy["stages"]:
        stage |= {"async_scheduling": False, "enforce_eager": True, "max_model_len": 8192, "dtype": "float32"}
        stage |= {"max_num_batched_tokens": 8192}
    (out / "deploy.yaml").write_text(yaml.safe_dump(deploy))


def _speaker_encoder(file: Path) -> None:
    """Writes a stand-in for CAM++, which turns frames of 80 numbers into 192 numbers."""
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 13]>
        speaker (float[1, T, 80] frames) => (float[1, 192] voice) {
            peaks = ReduceMax <axes = [1], keepdims = 0> (frames)
            voice = MatMul (peaks, weight)
        }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.randn(80, 192).numpy(), "weight"))
    onnx.save(model, file)
