"""Adapters for BAGEL, whose denoiser is a language model's decoder under a name that only the engine has."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.worker import Worker, differing

pytestmark = pytest.mark.tier("full")

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
DRAWING = [
    *(f"layers.1.self_attn.{name}_moe_gen" for name in PROJECTIONS),
    *(f"layers.0.mlp_moe_gen.{name}_proj" for name in ("gate", "up", "down")),
]
READING = ["layers.0.self_attn.k_proj", "layers.0.mlp.up_proj"]


def write(model, file, prefix, layers):
    """Writes an adapter, and returns the checkpoint with its change merged."""
    torch.manual_seed(0)
    weights, tensors = load_file(model / "ema.safetensors"), {}
    for layer in layers:
        name = f"language_model.model.{layer}.weight"
        up, down = torch.randn(len(weights[name]), 4) * 0.3, torch.randn(4, weights[name].shape[1]) * 0.3
        tensors |= {f"{prefix}{layer}.lora_A.weight": down, f"{prefix}{layer}.lora_B.weight": up}
        weights[name] = weights[name].float() + up @ down
    save_file(tensors, file)
    return weights


def test_every_naming_equals_the_merged_checkpoint(models, worker, tmp_path):
    served, merged = worker("bagel"), shutil.copytree(models / "bagel", tmp_path / "merged")
    assert served.way == "fused"
    save_file(write(models / "bagel", tmp_path / "unused", "", DRAWING + READING), merged / "ema.safetensors")
    expected, base = Worker(merged).weights(), served.weights()
    assert len(differing(base, expected)) == 6
    prefixes = ("language_model.model.", "model.", "bagel.language_model.model.", "transformer.", "")
    for index, prefix in enumerate(prefixes):
        file = tmp_path / f"{index}.safetensors"
        write(models / "bagel", file, f"base_model.model.{prefix}", DRAWING + READING)
        served.check_as_gateway(file)
        served.use((file, 1))
        torch.testing.assert_close(served.weights(), expected, rtol=1e-5, atol=1e-5)
    served.use()
    assert differing(served.weights(), base) == []


def test_second_of_two_stages_takes_only_the_layers_that_draw(models, worker, tmp_path, monkeypatch):
    served = worker("bagel")
    monkeypatch.setattr(served.config, "omni_kv_config", {"need_recv_cache": True})
    write(models / "bagel", tmp_path / "draws.safetensors", "language_model.model.", DRAWING)
    write(models / "bagel", tmp_path / "reads.safetensors", "language_model.model.", DRAWING + READING)
    assert served.fault_of(tmp_path / "draws.safetensors") is None
    assert "reads the prompt, which runs in another stage" in served.fault_of(tmp_path / "reads.safetensors")
