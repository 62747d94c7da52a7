"""Changing weights in place: getting them back, rounding, and memory."""

import copy
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from omni_sm_serve.adapters.files import cache_id
from omni_sm_serve.plugin_api import PROBE_ADAPTER
from omni_sm_serve.plugins.lora import arithmetic, memory
from omni_sm_serve.plugins.lora.terms import Matrix, Term
from tests.support.worker import Worker, differing

MIXED = ["kohya-clip", "peft-all-linear", "peft-conv", "peft-lora-bias", "peft-qkv", "comfy", "peft-dora", "kohya-lokr"]


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_any_sequence_gives_the_same_bits_and_then_the_base(models, adapter, monkeypatch, printed, dtype, room):
    monkeypatch.setattr(memory, "has_room", lambda *_: room)
    worker, chance = Worker(models / "image", dtype), random.Random(0)
    base, first = worker.weights(), (adapter("image", "kohya"), 0.7)
    worker.use(first)
    adapted = worker.weights()
    assert differing(base, adapted)
    for _ in range(40):
        worker.use(
            *((adapter("image", case), chance.uniform(-2, 2)) for case in chance.sample(MIXED, chance.randrange(4)))
        )
    worker.use(first)
    assert differing(adapted, worker.weights()) == []
    worker.use()
    assert differing(base, worker.weights()) == []
    assert ("weights in host memory" if room else "weights in a temporary file") in printed()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0.0003, 0.001, 0.01])
def test_rounding_keeps_a_small_change(dtype, size):
    torch.manual_seed(0)
    original = (torch.randn(1536, 1536) * 0.02).to(dtype)
    up, down = torch.randn(1536, 16).bfloat16(), torch.randn(16, 1536).bfloat16()
    change = up.float() @ down.float()
    strength = float(size * original.float().norm() / change.norm())
    weights = torch.empty_like(original)
    arithmetic.add_with_torch(weights, original, [Term("", Matrix(up, down), strength)], 1)
    kept = ((weights.float() - original.float()) * change).sum() / (strength * change.square().sum())
    assert kept == pytest.approx(1, abs=0.02)
    arithmetic.add_with_torch(weights, original, [Term("", Matrix(up, down), 0.0)], 1)
    assert weights.equal(original)


def test_small_scale_reaches_a_bfloat16_model(models, zoo, adapter):
    worker = Worker(models / "video", torch.bfloat16)
    name = "transformer.blocks.0.attn2.to_q.weight"
    base, change = worker.weights()[name].float(), load_file(zoo / "video/changes/peft-qkv.safetensors")[name]
    scale = float(0.003 * base.norm() / change.norm())
    worker.use((adapter("video", "peft-qkv"), scale))
    moved = worker.weights()[name].float() - base
    nearest = (base + scale * change).bfloat16().float() - base
    assert (moved[nearest == 0] * change[nearest == 0]).sum() > 0.7 * scale * change[nearest == 0].square().sum()


@pytest.mark.parametrize("case", ["peft-dora", "kohya-lokr", "kohya-loha-dora"])
def test_other_methods_in_a_bfloat16_model(worker, zoo, adapter, case):
    video, name = worker("video", dtype=torch.bfloat16), "transformer.blocks.0.attn2.to_q.weight"
    video.use()
    base, change = video.weights()[name].float(), load_file(zoo / f"video/changes/{case}.safetensors")[name]
    video.use((adapter("video", case), 1))
    assert (video.weights()[name].float() - base - change).norm() < 0.02 * change.norm()


def test_lokr_is_kept_as_its_factors(worker, adapter):
    file = adapter("image", "kohya-lokr")
    assert worker("image").fault_of(file) is None
    terms = worker("image").manager._cache[cache_id(str(file))].terms
    held = {tensor.data_ptr(): tensor.nbytes for _, term in terms for tensor in term.product.tensors}
    assert 0 < sum(held.values()) < file.stat().st_size


KERNEL = """
import torch
from omni_sm_serve.plugins.lora import arithmetic, kernel
from omni_sm_serve.plugins.lora.terms import Matrix, Term
torch.manual_seed(0)
original = torch.randn(80, 144).half()
up, down = torch.randint(-9, 9, (40, 80)).float(), torch.randint(-9, 9, (40, 144)).float()  # their sums are exact
ours, reference = original.clone(), original.clone()
kernel.add_with_triton(ours, ours, up, down, 2**-17, 12345)
arithmetic.add_with_torch(reference, original, [Term("", Matrix(up.T, down), 2**-17)], 12345)
assert ours.equal(reference) and (ours != original).float().mean() > 0.5
"""


@pytest.mark.tier("ci")
def test_kernel_gives_the_bits_that_torch_does():
    """In Triton's interpreter, which has no bfloat16."""
    subprocess.run([sys.executable, "-c", KERNEL], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_failure_midway_leaves_the_base_model(models, adapter, monkeypatch):
    worker = Worker(models / "image")
    base, add, written = worker.weights(), arithmetic.add_with_torch, []

    def fail_at_the_fifth(weights, *arguments):
        add(weights, *arguments)
        written.append(weights)
        if len(written) == 5:
            raise torch.OutOfMemoryError

    worker.use((adapter("image", "peft-all-linear"), 1))
    adapted = worker.weights()
    monkeypatch.setattr(arithmetic, "add_with_torch", fail_at_the_fifth)
    with pytest.raises(torch.OutOfMemoryError):
        worker.use((adapter("image", "kohya"), 1))
    assert differing(base, worker.weights()) == []
    worker.use((adapter("image", "peft-all-linear"), 1))
    assert differing(adapted, worker.weights()) == []


def test_no_room_anywhere_is_said_so(models, adapter, monkeypatch):
    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(memory, "has_room", lambda *_: False)
    monkeypatch.setattr(os, "posix_fallocate", disk_is_full)
    worker = Worker(models / "image")
    base = worker.weights()
    with pytest.raises(MemoryError, match=r"No space left.*TMPDIR"):
        worker.use((adapter("image", "kohya"), 1))
    assert differing(base, worker.weights()) == []


@pytest.mark.parametrize(("free", "total", "expected"), [(4, 24, False), (13, 24, False), (60, 80, True)])
def test_gpu_keeps_copies_only_while_half_of_it_stays_free(monkeypatch, free, total, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * 2**30, total * 2**30))
    assert memory.has_room(torch.device("cuda"), 2 * 2**30) is expected


@pytest.mark.tier("ci")
def test_memory_is_bounded_over_hundreds_of_adapters(models, adapter, monkeypatch, tmp_path, printed):
    source = adapter("image", "diffusers-bare")
    monkeypatch.setattr(memory, "cache_bytes", lambda: 10 * source.stat().st_size)
    worker = Worker(models / "image")
    worker.use((source, 1))
    adapted = worker.weights()
    for number in range(300):
        worker.use((shutil.copy(source, tmp_path / f"{number}.safetensors"), 1))
    assert 10 <= len(worker.manager.list_adapters()) < 20
    assert printed().count("untouched weights") == 1
    worker.use((source, 1))
    assert differing(adapted, worker.weights()) == []


def test_cached_prompts_do_not_outlive_a_text_encoders_adapter(worker, adapter):
    caching, plain = worker("image", enable_prompt_embed_cache=True), worker("image")
    assert caching.render().equal(caching.render())
    assert caching.engine.model_runner.prompt_embed_cache.hits
    for scaled in ([], [(adapter("image", "kohya-clip"), 1)], []):
        assert caching.render(*scaled).equal(plain.render(*scaled))


def test_default_adapter_may_be_a_file(models, worker, adapter):
    path = adapter("image", "kohya-clip")
    worker("image").use((path, 0.5))
    preloaded = Worker(models / "image", lora_path=str(path), lora_scale=0.5)
    assert differing(preloaded.weights(), worker("image").weights()) == []


def test_recompile_limit_is_raised_for_every_thread_where_the_engines_layers_run(worker):
    assert worker("image", enable_cpu_offload=True).way == "layers"
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch._dynamo.config.recompile_limit).result() == 64


@pytest.mark.parametrize("model", ["image", "video"])
@pytest.mark.parametrize("has_engine_layers", [True, False])
def test_adapter_of_the_start_up_proof_changes_the_render(worker, monkeypatch, model, has_engine_layers):
    own = worker(model)
    if not has_engine_layers:
        monkeypatch.setattr(own.manager, "_model", copy.copy(own.manager._model))
        own.manager._model.linears = {}
    own.manager.remove_adapter(cache_id(PROBE_ADAPTER))
    base, probed = own.render(), own.render((PROBE_ADAPTER, 1.0))
    assert ((probed - base).abs().max() > 0.01, torch.equal(own.render(), base)) == (True, True)
