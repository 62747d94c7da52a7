"""Whole or not at all, and where the plugin stands aside."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest
from vllm_omni.diffusion.lora.manager import DiffusionLoRAManager
from vllm_omni.diffusion.models.sd3.pipeline_sd3 import StableDiffusion3Pipeline
from vllm_omni.diffusion.models.sd3.sd3_transformer import SD3Transformer2DModel

from omni_sm_serve.plugins.lora import dora, memory
from tests.support.worker import Worker, differing, request_for

QKV = "lora_unet_joint_blocks_1_x_block_attn_qkv"
UP, DOWN = f"{QKV}.lora_up.weight", f"{QKV}.lora_down.weight"


def with_layer(name, rows=32):
    return lambda _: {f"{name}.lora_up.weight": torch.ones(rows, 2), f"{name}.lora_down.weight": torch.ones(2, 32)}


FAULTS = {
    "no place for the tensor lora_unet_joint_blocks_9_x_block_attn_proj.lora_up": with_layer(
        "lora_unet_joint_blocks_9_x_block_attn_proj"
    ),
    "no place for the tensor lora_te1_nothing.lora_up": with_layer("lora_te1_nothing"),
    "no place for the tensor vae.decoder.conv_in.diff_b": lambda _: {"vae.decoder.conv_in.diff_b": torch.ones(8)},
    "proj_out.lora_up.weight is 5x32 there and 64x32 here": with_layer("proj_out", 5),
    f"{UP} has values that are not finite": lambda old: {UP: old[UP].index_fill(0, torch.tensor(3), torch.nan)},
    f"{DOWN} has values that are not finite": lambda old: {DOWN: old[DOWN].index_fill(1, torch.tensor(0), torch.inf)},
    f"{QKV}.alpha has values that are not finite": lambda _: {f"{QKV}.alpha": torch.tensor(torch.inf)},
    f"{UP} is of type torch.int8": lambda old: {UP: old[UP].to(torch.int8)},
    f"{QKV}.dora_scale has the shape [32, 1]": lambda _: {f"{QKV}.dora_scale": torch.ones(32, 1)},
    f"{QKV}.dora_scale has values that are not": lambda _: {f"{QKV}.dora_scale": torch.full((96, 1), torch.nan)},
    f"OFT (it has the tensor {QKV}.oft_blocks)": lambda _: {f"{QKV}.oft_blocks": torch.ones(2, 2)},
    "no place for the tensor blocks.0.cross_attn.k_img": with_layer("blocks.0.cross_attn.k_img"),
    "has no effect": lambda old: {key: value * 0 for key, value in old.items() if "lora_up" in key},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_tensor_refuses_the_adapter_and_its_stack(worker, adapter, tmp_path, fault):
    good = adapter("image", "kohya")
    tensors = load_file(good / "kohya.safetensors")
    save_file(tensors | FAULTS[fault](tensors), bad := tmp_path / "bad.safetensors")
    image = worker("image")
    image.use()
    base = image.weights()
    assert fault in image.fault_of(bad)
    with pytest.raises(ValueError):  # noqa: PT011
        image.use((good, 1), (bad, 1))
    assert differing(base, image.weights()) == []


@pytest.mark.parametrize(
    ("case", "method"), [("peft-dora", "DoRA"), ("kohya-lokr", "LoKr"), ("peft-tucker-loha", "LoHa")]
)
def test_other_methods_are_refused_by_name_in_the_engines_layers(worker, adapter, case, method):
    offloaded = worker("image", enable_cpu_offload=True)
    base = offloaded.render()
    assert f"is part of a {method}" in offloaded.fault_of(adapter("image", case))
    with pytest.raises(ValueError, match=method):
        offloaded.use((adapter("image", "kohya"), 1), (adapter("image", case), 1))
    assert offloaded.render().equal(base)


def test_dora_is_refused_where_the_workers_hold_a_part_of_its_layer(worker, adapter, monkeypatch):
    monkeypatch.setattr(dora, "_sum_over_workers", lambda values: values.div_(2))
    worker("image").use()
    with pytest.raises(ValueError, match="needs all of its layer"):
        worker("image").use((adapter("image", "peft-dora"), 1))


def test_harmless_surplus_is_named(worker, adapter, tmp_path, printed):
    file = shutil.copy(adapter("video", "lightx2v-image"), tmp_path)
    assert worker("video").fault_of(file) is None
    (line,) = (line for line in printed().splitlines() if "left out" in line)
    assert all(name in line for name in ("blocks.N.cross_attn.k_img", "v_img", "norm_k_img", "img_emb.proj.4"))
    assert "no place" in worker("image").fault_of(file)
    save_file({key: value for key, value in load_file(file).items() if "img" in key}, only := tmp_path / "only")
    assert "no place" in worker("video").fault_of(only)


def test_surplus_that_changes_nothing_is_left_out(worker, adapter, tmp_path, printed):
    image, good = worker("image"), adapter("image", "kohya")
    zero = {"lora_unet_more.lora_up.weight": -torch.zeros(8, 2), "lora_unet_more.lora_down.weight": torch.ones(2, 8)}
    save_file(load_file(good / "kohya.safetensors") | zero, file := tmp_path / "more.safetensors")
    image.check_as_gateway(file)
    assert image.render((file, 1)).equal(image.render((good, 1)))
    assert "lora_unet_more" in printed()


def test_pair_needs_two_experts(worker, adapter):
    assert "two experts" in worker("video").fault_of(adapter("video-pair", "pair"))


@pytest.mark.parametrize(("boundary", "loaded", "absent"), [(0.0, "high", "low"), (1.0, "low", "high")])
def test_file_for_the_expert_that_is_not_loaded_is_refused(worker, adapter, boundary, loaded, absent):
    half, pair = worker("video-pair", boundary_ratio=boundary), adapter("video-pair", "pair")
    assert half.fault_of(pair / f"{loaded}_noise_model.safetensors") is None
    assert "has not loaded" in half.fault_of(pair / f"{absent}_noise_model.safetensors")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ({1: torch.ones(2)}, "1 is not one"),
        ({"a.diff": torch.ones(2).to_sparse()}, "'a.diff' is not one"),
        (None, "LFS"),
    ],
)
def test_pickle_of_something_else_is_refused(worker, tmp_path, content, fault):
    file = tmp_path / "odd.bin"
    torch.save(content, file) if content else file.write_text("version https://git-lfs")
    assert fault in worker("image").fault_of(file)


@pytest.mark.parametrize("options", [{}, {"enable_cpu_offload": True}])
def test_placing_an_id_again_takes_the_files_as_they_are_then(worker, adapter, tmp_path, options):
    image, folder = worker("image", **options), tmp_path / "live"
    for case in ("peft-qkv", "peft-usual"):
        shutil.copytree(adapter("image", case), folder, dirs_exist_ok=True)
        assert image.engine.omni_sm_place_adapter(str(folder), 7) == {"fault": None}
    image.manager.set_active_adapter(LoRARequest("live", 7, str(folder)))
    placed = image.pipeline.transformer.transformer_blocks[0].attn.to_out[0](torch.ones(1, 32))[0]
    image.use((adapter("image", "peft-usual"), 1))
    assert placed.equal(image.pipeline.transformer.transformer_blocks[0].attn.to_out[0](torch.ones(1, 32))[0])


@pytest.mark.parametrize("name", ["drift", "low_poly"])
def test_file_that_names_no_expert_is_refused_only_where_there_are_two(worker, adapter, tmp_path, printed, name):
    named = shutil.copy(adapter("video-pair", "wan22_low_drift"), tmp_path)
    file = shutil.copy(named, tmp_path / f"{name}.safetensors")
    assert "put high_noise or low_noise in the name" in worker("video-pair").fault_of(file)
    assert worker("video-pair").fault_of(named) is None
    assert "goes to the expert for low noise" in printed()
    assert worker("video").render((file, 1)).equal(worker("video").render((named, 1)))


@pytest.mark.parametrize(("case", "key"), [("peft-conv", "pos_embed.proj"), ("kohya-clip", "lora_te1_")])
def test_what_the_engines_layers_do_not_reach_is_refused(worker, adapter, case, key):
    fault = worker("image", enable_cpu_offload=True).fault_of(adapter("image", case))
    assert key in fault
    assert "cannot be changed in place" in fault


@pytest.mark.parametrize("offloaded", [False, True])
def test_the_engines_own_names_are_taken(worker, tmp_path, offloaded):
    """Its own loader needs them, so people have such files."""
    video = worker("video", enable_cpu_offload=True) if offloaded else worker("video")
    down, up = torch.randn(4, 32), torch.randn(96, 4)
    theirs = {"attn1.to_qkv": up, "attn1.to_out": up[:32], "ffn.net_0.proj": up[:64]}
    usual = dict(zip(("attn1.to_q", "attn1.to_k", "attn1.to_v"), up.split(32), strict=True))
    usual |= {"attn1.to_out.0": up[:32], "ffn.net.0.proj": up[:64]}
    renders = []
    for name, layers in (("theirs", theirs), ("usual", usual)):
        tensors = {f"transformer.blocks.0.{layer}.lora_A.weight": down.clone() for layer in layers}
        tensors |= {f"transformer.blocks.0.{layer}.lora_B.weight": own.clone() for layer, own in layers.items()}
        save_file(tensors, tmp_path / f"{name}.safetensors")
        renders.append(video.render((tmp_path / f"{name}.safetensors", 1)))
    assert renders[0].equal(renders[1])
    assert not renders[0].equal(video.render())


@pytest.mark.parametrize("vanishes", [False, True])
def test_files_that_change_after_their_check_give_the_checked_weights_or_an_error(
    models, adapter, monkeypatch, tmp_path, vanishes
):
    monkeypatch.setattr(memory, "cache_bytes", lambda: 1)  # which holds one adapter
    worker, other = Worker(models / "image"), adapter("image", "kohya-clip")
    file = shutil.copy(adapter("image", "diffusers-bare"), tmp_path / "mine.safetensors")
    waiting = request_for((file, 1))
    assert worker.fault_of(file) is None
    worker.use((file, 1))
    checked = worker.weights()
    worker.use()
    os.unlink(file) if vanishes else shutil.copy(other, file)
    worker.manager.set_active_adapter(*waiting)
    assert differing(checked, worker.weights()) == []
    worker.use((other, 1))
    with pytest.raises(ValueError, match="changed or gone since they were checked"):
        worker.manager.set_active_adapter(*waiting)


def test_hub_id_is_read_from_the_hubs_cache(worker, adapter, monkeypatch, tmp_path):
    repository, revision = tmp_path / "models--org--style", "0" * 40
    shutil.copytree(adapter("image", "kohya"), repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    image = worker("image")
    assert image.render(("org/style", 1)).equal(image.render((adapter("image", "kohya"), 1)))
    assert "cannot be downloaded" in image.fault_of("org/other")


def assert_left_to_the_engine(worker, reason):
    assert reason in worker.engine.omni_sm_lora_way()["reason"]
    assert (worker.way, type(worker.manager)) == ("engine", DiffusionLoRAManager)
    assert not worker.render().equal(worker.render((worker.model / "adapters/ink", 1)))


def test_pipeline_with_its_own_loader_keeps_it(models, monkeypatch):
    monkeypatch.setattr(StableDiffusion3Pipeline, "_load_diffusion_lora_adapter", lambda *_, **__: None, raising=False)
    assert_left_to_the_engine(Worker(models / "image"), "loads adapters in its own way")


def test_model_that_changes_weights_as_it_loads_them_is_left_to_the_engine(models, monkeypatch):
    load = SD3Transformer2DModel.load_weights
    doubling = lambda model, weights: load(model, ((name, value * 2) for name, value in weights))  # noqa: E731
    monkeypatch.setattr(SD3Transformer2DModel, "load_weights", doubling)
    assert_left_to_the_engine(Worker(models / "image"), "cannot follow")
