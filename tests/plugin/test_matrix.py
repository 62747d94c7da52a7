"""Each file, and stacks of them, against a copy of the model with the same change merged into its checkpoint."""

import gc
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch

from omni_sm_serve.engine.process import free_port
from omni_sm_serve.plugins.lora import arithmetic
from tests.support import zoo as makers
from tests.support.worker import Worker, assert_equals_merged, differing

EVERYWHERE = """
    peft-easy peft-qkv peft-usual peft-blocks peft-all-linear peft-proj-out peft-last-proj-out peft-regex peft-alpha
    peft-rslora peft-fp16 peft-bf16 peft-patterns peft-ranks peft-pickled diffusers-usual diffusers-no-metadata
    diffusers-all-linear diffusers-patterns diffusers-bare kohya comfy comfy-ab onetrainer ai-toolkit
""".split()  # noqa: SIM905
METHODS = ["peft-dora", "kohya-lokr", "kohya-dora", "kohya-dora-inputs", "kohya-loha-dora"]
CONVOLUTIONS = ["peft-conv", "peft-conv-dora", "peft-conv-lokr", "peft-tucker-lokr", "peft-tucker-loha"]
ON_KLEIN = """
    peft-lokr peft-lokr-whole peft-loha diffusers-dora ai-toolkit-lokr ai-toolkit-dora kohya-loha simpletuner-lokr
    simpletuner-lokr-dora
""".split()  # noqa: SIM905
WITH_CLIP = ["diffusers-clip", "peft-renamed-clip", "kohya-clip"]
CASES = {
    "image": [*EVERYWHERE, *METHODS, *WITH_CLIP, *CONVOLUTIONS, "peft-lora-bias", "header-alpha", "header-prefix"],
    "edit": [*EVERYWHERE, *METHODS, *WITH_CLIP, "peft-lora-bias"],
    "klein": [*EVERYWHERE, *METHODS, *ON_KLEIN],
    "video": [
        *EVERYWHERE,
        *METHODS,
        "peft-lora-bias",
        "diffsynth",
        "lightx2v-bias",
        "lightx2v-norms",
        "lightx2v-image",
    ],
    "video-pair": ["peft-high-noise", "pair", "wan22_low_drift"],
}
STACKS = {
    "image": [("peft-conv", 0.7), ("kohya-clip", -0.5), ("diffusers-clip", 1), ("peft-lora-bias", 0.3)],
    "edit": list(zip([*EVERYWHERE[-7:], "peft-all-linear"], (0.3, -0.2, 0, 0.4, 0.1, 0.5, 0.2, 0.6), strict=True)),
    "klein": [("kohya", 0.7), ("peft-patterns", 1), ("kohya", 0.1)],
    "video": [("lightx2v-norms", 0.5), ("lightx2v-bias", 1), ("peft-rslora", 0.8)],
    "video-pair": [("pair", 0.7), ("peft-high-noise", 1), ("wan22_low_drift", 0.5)],
}


def test_the_cases_are_all_that_the_zoo_holds(zoo):
    written = {folder.name: {file.stem for file in folder.glob("changes/*")} for folder in zoo.iterdir()}
    assert written == {model: set(cases) for model, cases in CASES.items()}


def file_cases():
    """The default tier tries each format on `image`, and on other models kohya's and those that `image` lacks."""
    for model, cases in CASES.items():
        for case in cases:
            is_core = model == "image" or case not in CASES["image"] or case == "kohya"
            tier = "default" if is_core else "full" if case in METHODS and model != "klein" else "ci"
            yield pytest.param(model, case, marks=pytest.mark.tier(tier))


@pytest.mark.parametrize(("model", "case"), list(file_cases()))
def test_file(worker, adapter, merged, model, case):
    assert worker(model).way == "fused"
    worker(model).check_as_gateway(adapter(model, case))
    assert_equals_merged(worker(model), merged(model, (case, 0.8)), (adapter(model, case), 0.8))


@pytest.mark.parametrize("model", STACKS)
def test_stack(worker, adapter, merged, model):
    members = [(adapter(model, case), scale) for case, scale in STACKS[model]]
    assert_equals_merged(worker(model), merged(model, *STACKS[model]), *members)


def test_stack_of_all_methods_is_the_sum_of_their_changes(worker, adapter, merged, monkeypatch):
    """Another adapter is in the weights as the DoRAs are first used, and each layer is written in several chunks."""
    monkeypatch.setattr(arithmetic, "_CHUNK_ELEMENTS", 200)
    cases = ["kohya", "kohya-dora", "kohya-dora", "kohya-dora-inputs", "peft-dora", "kohya-lokr", "kohya-loha"]
    scaled = list(zip(cases, (0.3, 0.7, 0.2, -0.5, 1.5, 1, 0.4), strict=True))
    klein = worker("klein")
    klein.use()
    base = klein.weights()
    for adapter_id in klein.manager.list_adapters():
        klein.manager.remove_adapter(adapter_id)
    klein.use((adapter("klein", "peft-all-linear"), 1))
    klein.use(*(members := [(adapter("klein", case), scale) for case, scale in scaled]))
    first = klein.weights()
    assert_equals_merged(klein, merged("klein", *scaled), *members)
    assert differing(first, klein.weights()) == []
    klein.use((adapter("klein", "peft-dora"), 0))
    assert differing(base, klein.weights()) == []


@pytest.mark.parametrize(
    ("model", "scaled"),
    [
        ("image", [("kohya", 0.8)]),
        ("image", [("peft-patterns", 0.8)]),
        ("edit", [("peft-usual", 0.8), ("peft-qkv", -0.5)]),
        ("klein", [("diffusers-bare", 0.8)]),
        ("video", [("kohya", 0.8), ("diffsynth", 0.4)]),
        ("video-pair", [("pair", 0.8)]),
        ("video-pair", [("peft-high-noise", 1)]),
    ],
)
def test_in_the_engines_layers(worker, adapter, merged, model, scaled):
    offloaded = worker(model, enable_cpu_offload=True)
    assert offloaded.engine.omni_sm_lora_way() == {"way": "layers", "reason": "the weights are offloaded"}
    assert_equals_merged(offloaded, merged(model, *scaled), *((adapter(model, case), scale) for case, scale in scaled))


@pytest.fixture
def large_files(tmp_path):
    """A folder that is removed after the test. Its models are freed too, which each new Worker would keep for good."""
    yield tmp_path
    shutil.rmtree(tmp_path)
    gc.unfreeze()
    gc.collect()


@pytest.mark.tier("full")  # it takes gigabytes of memory
def test_linear1_at_the_real_width(models, large_files):
    """FLUX's single blocks stack q, k, v and a feed-forward, which diffusers splits only at this width."""
    model = large_files / "model"
    makers.merge(models / "edit", model, [])
    config = diffusers.FluxTransformer2DModel.load_config(model / "transformer")
    config |= {"num_layers": 0, "num_attention_heads": 24, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
    diffusers.FluxTransformer2DModel.from_config(config).save_pretrained(model / "transformer")
    maker = makers.Maker("edit", model, large_files / "zoo")
    maker.foreign("kohya", makers.original_names("edit", maker.transformer), makers.kohya)
    del maker  # each copy of the weights takes 700 MB
    makers.merge(model, large_files / "merged", [(large_files / "zoo/changes/kohya.safetensors", 0.1)])
    worker, expected = Worker(model), dict(Worker(large_files / "merged").pipeline.named_parameters())
    weights = dict(worker.pipeline.named_parameters())
    assert "transformer.single_transformer_blocks.0.attn.to_qkv.weight" in differing(weights, expected)
    worker.use((large_files / "zoo/adapters/kohya", 0.1))
    torch.testing.assert_close(dict(worker.pipeline.named_parameters()), expected, rtol=1e-5, atol=1e-5)


ONE_RANK = """
import sys
from tests.support.worker import Worker, assert_equals_merged
rank, port, model, merged, distilled, *adapters = sys.argv[1:]
options = {"rank": int(rank), "ranks": 2, "port": int(port)}
scaled = [(path, 0.5) for path in adapters]
worker = Worker(model, lora_backend="distill", lora_path=[distilled], lora_scale=0.5, **options)
merged = Worker(merged, **options)
attention = worker.pipeline.transformer.blocks[0].attn1
assert (worker.way, len(attention.to_qkv.weight), attention.to_out.weight.shape[1]) == ("fused", 48, 16)
assert_equals_merged(worker, merged, *scaled)
"""


@pytest.mark.tier("ci")
def test_tensor_parallelism(models, zoo, adapter, tmp_path):
    """Wan has layers cut by rows and by columns, and cuts its norms itself. The first case is the distilled one."""
    cases = ["kohya-loha-dora", "lightx2v-norms", "peft-all-linear", "peft-dora", "kohya-dora-inputs", "kohya-lokr"]
    makers.merge(models / "video", tmp_path, [(zoo / f"video/changes/{case}.safetensors", 0.5) for case in cases])
    arguments = [str(free_port()), models / "video", tmp_path, *(adapter("video", case) for case in cases)]
    ranks = [subprocess.Popen([sys.executable, "-c", ONE_RANK, rank, *arguments]) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
