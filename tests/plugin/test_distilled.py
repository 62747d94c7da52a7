"""The adapter of --lora-backend distill against a model that has its change merged into the checkpoint."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_sm_serve.plugins.lora import obstacles
from omni_sm_serve.plugins.lora.distilled import refuse_if_ignored
from tests.support.worker import Worker, differing
from tests.support.zoo import merge

HIGH, LOW = "high_noise_model.safetensors", "low_noise_model.safetensors"


def distilled(model, *paths, scale=1.0, **options):
    return Worker(model, lora_backend="distill", lora_path=[*map(str, paths)], lora_scale=scale, **options)


def assert_same_weights(worker, expected):
    torch.testing.assert_close(worker.weights(), expected.weights(), rtol=1e-5, atol=1e-5)


def assert_same_render(result, expected, other):
    change = (expected - other).abs().max()
    assert change > 1e-4
    assert (result - expected).abs().max() < change / 100


@pytest.mark.parametrize(
    ("options", "way"),
    [({}, "fused"), pytest.param({"enable_cpu_offload": True}, "layers", marks=pytest.mark.tier("ci"))],
)
def test_is_under_every_request_at_its_scale(models, worker, adapter, merged, options, way):
    """The engine's SD3 has no loader for it."""
    served = distilled(models / "image", adapter("image", "kohya"), scale=0.6, **options)
    assert served.way == way
    alone = merged("image", ("kohya", 0.6)).render()
    both = merged("image", ("kohya", 0.6), ("peft-qkv", 0.8)).render()
    assert_same_render(served.render(), alone, worker("image").render())
    assert_same_render(served.render((adapter("image", "peft-qkv"), 0.8)), both, alone)
    assert_same_render(served.render(), alone, both)


@pytest.mark.parametrize("case", ["kohya-dora-inputs", pytest.param("kohya", marks=pytest.mark.tier("ci"))])
def test_dora_on_top_is_measured_against_the_checkpoint(models, adapter, merged, case):
    served = distilled(models / "image", adapter("image", case), scale=0.6)
    served.use((adapter("image", "peft-dora"), 0.8))
    assert_same_weights(served, merged("image", (case, 0.6), ("peft-dora", 0.8)))


@pytest.mark.tier("ci")
@pytest.mark.parametrize("names", [(HIGH, LOW), (LOW, HIGH), ("b.safetensors", "a.safetensors"), ("",)])
def test_each_expert_gets_its_file_once(models, adapter, merged, tmp_path, names):
    """The engine's Wan has a loader for it, which must not add it again."""
    folder = shutil.copytree(adapter("video-pair", "pair"), tmp_path / "pair")
    if "a.safetensors" in names:
        (folder / HIGH).rename(folder / names[0])
        (folder / LOW).rename(folder / names[1])
    served = distilled(models / "video-pair", *(folder / name for name in names), scale=0.7)
    assert_same_weights(served, merged("video-pair", ("pair", 0.7)))


@pytest.mark.tier("ci")
def test_expert_that_is_not_loaded_needs_no_place(models, worker, adapter):
    pair = adapter("video-pair", "pair")
    served = distilled(models / "video-pair", pair / HIGH, pair / LOW, boundary_ratio=1.0)
    changed = differing(served.weights(), worker("video-pair", boundary_ratio=1.0).weights())
    assert {name.partition(".")[0] for name in changed} == {"transformer_2"}


@pytest.mark.tier("ci")
@pytest.mark.parametrize(
    ("model", "files", "message"),
    [
        ("video-pair", [HIGH], "nothing for the expert for low noise"),
        ("video-pair", [HIGH, HIGH], "in the place of the expert for low noise"),
        ("video", [HIGH, LOW], "one path for each of its denoisers"),
        ("image", [HIGH], "has no place for the tensor"),
    ],
)
def test_files_that_do_not_fit_stop_the_worker(models, adapter, model, files, message):
    with pytest.raises(ValueError, match=f"The distilled adapter in .* cannot be used: .*{message}"):
        distilled(models / model, *(adapter("video-pair", "pair") / file for file in files))


@pytest.mark.tier("ci")
def test_without_our_fusing_it_starts_only_if_the_engine_applies_all_of_it(models, adapter, merged, monkeypatch):
    expected = merged("video", ("comfy-ab", 1))
    monkeypatch.setattr(obstacles, "_OWN_ADAPTER_CODE", ("forward",))
    file = adapter("video", "comfy-ab") / "comfy-ab.safetensors"
    with pytest.raises(ValueError, match=r"in its own way, and the engine would ignore it on StableDiffusion3Pipeline"):
        distilled(models / "image", adapter("image", "kohya"))
    with pytest.raises(ValueError, match="would ignore SM_VLLM_LORA_SCALE"):
        distilled(models / "video", file, scale=0.5)
    served = distilled(models / "video", file)
    assert served.way == "engine"
    torch.testing.assert_close(served.weights(), expected.weights(), rtol=0.01, atol=0.01)


def test_check_works_with_fusing_switched_off(worker, monkeypatch):
    engine = worker("image").engine
    monkeypatch.setattr(engine.od_config, "lora_backend", "distill")
    monkeypatch.setattr(engine.od_config, "lora_path", "/lightning.safetensors")
    with pytest.raises(ValueError, match=r"OMNI_SM_FUSE_LORA is not true.*would ignore it"):
        refuse_if_ignored(pytest.fail, engine)


@pytest.mark.tier("full")
@pytest.mark.parametrize(
    ("model", "file"),
    [
        ("qwen-image", "distill/lightning.safetensors"),
        ("qwen-image-edit", "distill/lightning.safetensors"),
        ("z-image", "adapters/toolkit.safetensors"),
        ("ernie", "adapters/toolkit.safetensors"),
    ],
)
def test_on_the_other_families(models, tmp_path, model, file):
    tensors, change = load_file(models / model / file), {}
    for key, down in tensors.items():
        layer, side, _ = key.rsplit(".", 2)
        if side in ("lora_down", "lora_A"):
            up = tensors[f"{layer}.{'lora_B' if side == 'lora_A' else 'lora_up'}.weight"]
            strength = tensors.get(f"{layer}.alpha", len(down)) / len(down)
            change[f"transformer.{layer.removeprefix('diffusion_model.')}.weight"] = strength * up @ down
    assert change
    save_file(change, tmp_path / "change")
    merge(models / model, tmp_path / "merged", [(tmp_path / "change", 0.5)])
    assert_same_weights(distilled(models / model, models / model / file, scale=0.5), Worker(tmp_path / "merged"))
