"""When a graph is made and trusted. On the CPU a trace of the operators stands in for one, and freezes as much."""

import base64
import io
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_sm_serve.logs import log
from omni_sm_serve.plugins.speedups import replayer as rules
from omni_sm_serve.plugins.speedups.replayer import Recording, Replayer


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.operations.append((operator, args, kwargs or {}, result))
        return result

    def replay(self, output):
        fresh = {}
        for operator, args, kwargs, result in self.operations:
            args, kwargs = tree_map_only(torch.Tensor, lambda it: fresh.get(id(it), it), (args, kwargs))
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(operator(*args, **kwargs)), strict=True))
        output.copy_(fresh[id(output)])


class Tracer:
    def __init__(self, gain=2, size=1, budget=100, fault=None):
        self.gain, self.size, self.budget, self.fault = gain, size, budget, fault
        self.records = self.replays = 0

    def record(self, call):
        self.records += 1
        if self.fault:
            raise self.fault
        with Trace() as trace:
            output = call()

        def replay():
            self.replays += 1
            trace.replay(output)

        return Recording(replay, output, self.size)

    def timed(self, call):
        before = self.replays
        return call(), 1 if self.replays > before else self.gain

    def release(self):
        pass


@pytest.fixture(autouse=True)
def _log(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level("INFO", log.name)


def denoise(hidden_states, timestep, return_dict, **_):
    return (hidden_states * timestep + 1,)


def render(replayer, rows=2, timesteps=(0.9, 0.8, 0.7), forward=denoise, **more):
    replayer.begin_render()
    for timestep in timesteps:
        inputs = {"hidden_states": torch.randn(rows, 4), "timestep": torch.tensor(timestep), "return_dict": False}
        assert torch.equal(replayer(**inputs, **more)[0], forward(**inputs)[0])


def is_replayed(replayer, tracer, **how):
    before = tracer.replays
    render(replayer, **how)
    return tracer.replays > before


@pytest.mark.parametrize("model", ["image", "klein"])
def test_replayed_renders_equal_plain_ones_under_changing_adapters(models, adapter, model):
    from omni_sm_serve.plugins.speedups.worker import attach
    from tests.support.worker import Worker

    worker, tracer = Worker(models / model), Tracer()
    path = adapter(model, "comfy")
    cases = [[], [(path, 1.0)], [(path, 0.5)], []]
    expected = [worker.render(*case) for case in cases]
    attach(worker.pipeline, tracer)
    assert all(torch.equal(worker.render(*case), plain) for case, plain in zip(cases, expected, strict=True))
    assert not torch.equal(expected[0], expected[1])
    assert tracer.records == 1
    assert tracer.replays >= 3 * 4


@pytest.mark.parametrize("model", ["image", "klein"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_bytes_made_in_the_worker_give_the_engines_own_pixels(worker, model, dtype):
    from vllm_omni.diffusion.registry import get_diffusion_post_process_func
    from vllm_omni.entrypoints.openai.image_api_utils import encode_image_base64_with_compression as encode

    from omni_sm_serve.plugins.speedups import pixels

    decoded, latents = torch.randn(2, 3, 64, 48).to(dtype), torch.randn(1, 16, 8, 8)
    finish = get_diffusion_post_process_func(worker(model).config)
    expected = finish(decoded)
    pipeline = SimpleNamespace(forward=lambda: [SimpleNamespace(output=decoded), SimpleNamespace(output=latents)])
    pixels.attach(pipeline)
    converted, untouched = (result.output for result in pipeline.forward())
    assert converted.dtype == torch.uint8
    assert finish(decoded) == expected
    for kind in ("png", "jpeg"):
        for ours, theirs in zip(finish(converted), expected, strict=True):
            first, second = (Image.open(io.BytesIO(base64.b64decode(encode(it, kind)))) for it in (ours, theirs))
            assert (first.format, first.size, first.tobytes()) == (second.format, second.size, second.tobytes())
    assert untouched is latents


@pytest.mark.parametrize(
    ("model", "change", "reason"),
    [
        ("image", {}, None),
        ("klein", {}, None),
        ("video", {}, "verified for Wan"),
        ("image", {"enforce_eager": True}, "--enforce-eager"),
        ("image", {"cache_backend": "tea_cache"}, "--cache-backend"),
        ("image", {"diffusion_compile_granularity": "full"}, "--diffusion-compile-granularity"),
        ("image", {"parallel_config.world_size": 2}, "several GPUs"),
    ],
)
def test_only_verified_models_get_graphs(worker, monkeypatch, model, change, reason):
    from omni_sm_serve.plugins.speedups.worker import obstacle

    engine = worker(model).engine
    for name, value in {"enforce_eager": False, **change}.items():
        part, _, name = name.rpartition(".")
        monkeypatch.setattr(getattr(engine.od_config, part, engine.od_config), name, value)
    assert (reason in obstacle(engine)) if reason else obstacle(engine) is None


def test_the_engines_lora_layers_rule_graphs_out(worker, monkeypatch):
    from omni_sm_serve.plugins.speedups.worker import obstacle

    engine = worker("image").engine
    monkeypatch.setattr(engine.od_config, "enforce_eager", False)
    monkeypatch.setattr(engine, "omni_sm_lora_way", lambda: {"way": "layers"})
    assert "not fused" in obstacle(engine)


def test_a_shape_is_captured_when_it_comes_again():
    tracer = Tracer()
    replayer = Replayer(denoise, tracer)
    assert [is_replayed(replayer, tracer, rows=rows) for rows in (1, 2, 3, 1, 1)] == [False, False, False, True, True]
    assert tracer.records == 1


@pytest.mark.parametrize(
    ("tracer", "said"),
    [
        (Tracer(gain=1), "1.00 times the plain speed"),
        (Tracer(size=101), "do not fit"),
        (Tracer(fault=torch.OutOfMemoryError()), "no room"),
        (Tracer(fault=RuntimeError("not capturable")), "not capturable"),
    ],
)
def test_a_useless_capture_is_tried_once_and_costs_no_request(tracer, said, caplog):
    replayer = Replayer(denoise, tracer)
    assert not [is_replayed(replayer, tracer) for _ in range(4)][-1]
    assert tracer.records == 1
    assert said in caplog.text


@pytest.mark.parametrize(
    ("frozen", "timesteps"),
    [
        (lambda timestep: timestep.item(), (0.9,)),  # the trial finds it
        (lambda timestep: 2 if timestep > 0.5 else 3, (0.9, 0.1, 0.2)),  # the first real replay does
    ],
)
def test_a_graph_that_froze_a_value_is_never_trusted(frozen, timesteps, caplog):
    def forward(hidden_states, timestep, return_dict):
        return (hidden_states * frozen(timestep),)

    replayer = Replayer(forward, Tracer())
    for _ in range(3):
        render(replayer, timesteps=timesteps, forward=forward)
    assert "a replay differed" in caplog.text


def test_an_argument_that_a_graph_cannot_follow_runs_plainly():
    tracer = Tracer()
    replayer = Replayer(denoise, tracer)
    assert not any(is_replayed(replayer, tracer, options={"scale": 2}) for _ in range(3))


@pytest.mark.parametrize(("size", "most"), [(1, rules.MOST_GRAPHS), (30, 3)])
def test_graphs_are_bounded_and_idle_ones_make_room(size, most):
    tracer = Tracer(size=size)
    replayer = Replayer(denoise, tracer)
    for rows in [*range(1, 21)] * 2:
        render(replayer, rows)
    assert tracer.records == most
    for _ in range(rules.IDLE_RENDERS):
        render(replayer, 1)
    assert is_replayed(replayer, tracer, rows=20)
    assert is_replayed(replayer, tracer, rows=1)
    assert tracer.records == most + 1


def test_a_graph_that_had_no_room_is_tried_again_when_others_are_idle():
    tracer = Tracer(size=30)
    replayer = Replayer(denoise, tracer)
    assert [is_replayed(replayer, tracer, rows=1) for _ in range(2)][-1]
    tracer.size = 80
    assert not any(is_replayed(replayer, tracer, rows=2) for _ in range(rules.IDLE_RENDERS + 2))
    assert is_replayed(replayer, tracer, rows=2)
    assert tracer.records == 3


def test_a_render_that_runs_out_of_memory_frees_the_graphs():
    from omni_sm_serve.plugins.speedups.worker import attach

    def forward(fault=None):
        pipeline.transformer.forward(hidden_states=torch.ones(2, 4), timestep=torch.tensor(0.5), return_dict=False)
        if fault:
            raise fault

    pipeline, tracer = SimpleNamespace(forward=forward, transformer=SimpleNamespace(forward=denoise)), Tracer()
    attach(pipeline, tracer)
    for _ in range(3):
        pipeline.forward()
    with pytest.raises(torch.OutOfMemoryError):
        pipeline.forward(torch.OutOfMemoryError())
    replays = tracer.replays
    pipeline.forward()
    assert tracer.replays == replays > 0
