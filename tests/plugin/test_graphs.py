"""When a graph is made and trusted. On the CPU a trace of the operators stands in for one, and freezes as much."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_sm_serve.logs import log
from omni_sm_serve.plugins.diffusion import components
from omni_sm_serve.plugins.speedups import graphs
from omni_sm_serve.plugins.speedups import replayer as rules
from omni_sm_serve.plugins.speedups.cuda import ScalarsOnDevice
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
        for tensor in filter(torch.is_tensor, tree_leaves(output)):
            tensor.copy_(fresh[id(tensor)])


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


def replayer_for(forward, tracer):
    module = torch.nn.Module()
    module.forward = forward
    return Replayer("denoiser", module, tracer)


def as_worker(pipeline, manager=None):
    return SimpleNamespace(model_runner=SimpleNamespace(pipeline=pipeline), lora_manager=manager)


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


@pytest.mark.parametrize("model", ["image", "klein", "edit", "video", "video-pair", "audio"])
def test_replayed_renders_equal_plain_ones_under_changing_prompts_and_adapters(models, adapter, model, caplog):
    from tests.support.worker import Worker

    worker = Worker(models / model)
    path = adapter(model, "comfy")
    scales = [[], [(path, 1.0)], [(path, 0.5)], []] if path.exists() else [[]] * 4
    cases = list(zip(scales, ("a fox", "a red hen", "a big, bad wolf", "an ox"), strict=True))
    expected = [worker.render(*scaled, prompt=prompt) for scaled, prompt in cases]
    modules = components.denoisers(worker.pipeline) | components.text_encoders(worker.pipeline)
    tracers = {name: Tracer() for name in modules}
    for name, module in modules.items():
        graphs.attach(worker.engine, name, module, tracers[name])
    for (scaled, prompt), plain in zip(cases, expected, strict=True):
        assert torch.equal(worker.render(*scaled, prompt=prompt), plain)
    assert not torch.equal(expected[0], expected[1])
    assert {name for name, tracer in tracers.items() if tracer.replays > 3} >= set(
        components.denoisers(worker.pipeline)
    ), caplog.text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"enforce_eager": True}, "--enforce-eager"),
        ({"cache_backend": "tea_cache"}, "--cache-backend"),
        ({"diffusion_compile_granularity": "full"}, "--diffusion-compile-granularity"),
        ({"enable_cpu_offload": True}, "offloaded"),
    ],
)
def test_some_settings_rule_graphs_out(worker, monkeypatch, change, reason):
    engine = worker("image").engine
    for name, value in {"enforce_eager": False, **change}.items():
        monkeypatch.setattr(engine.od_config, name, value)
    found = graphs.obstacle(engine, components.denoisers(worker("image").pipeline))
    assert (reason in found) if reason else found is None


class Stateful(torch.nn.Module):
    """Keeps one kind of state, which `begin` resets as a pipeline would for each render."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.constant = kind, torch.ones(4)
        self.register_buffer("total", torch.zeros(4))

    def begin(self):
        self.first, self.step = None, 0
        self.total.zero_()

    def forward(self, hidden_states):
        if self.kind == "cache":
            self.first = hidden_states * 2 if self.first is None else self.first
            return hidden_states + self.first
        if self.kind == "counter":
            self.step += 1
            return hidden_states * (self.step > 40)
        return self.total.add_(hidden_states) * 1 if self.kind == "buffer" else hidden_states + self.constant


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("cache", "an earlier call has left"),
        ("counter", "attribute step"),
        ("buffer", "own tensors"),
        ("none", "takes"),
    ],
)
def test_a_module_with_state_gets_no_graph_and_keeps_its_state(kind, said, caplog):
    module, plain = Stateful(kind), Stateful(kind)
    replayer = Replayer("denoiser", module, Tracer())
    for _ in range(3):
        module.begin(), plain.begin(), replayer.begin_render()
        assert all(torch.equal(replayer(states), plain(states)) for states in torch.randn(50, 4))
    assert said in caplog.text


def test_graphs_end_when_the_engine_puts_its_lora_layers_in():
    module, tracer, manager = torch.nn.Linear(4, 4).requires_grad_(False), Tracer(), SimpleNamespace(_lora_modules={})
    pipeline = SimpleNamespace(forward=lambda batch: module(torch.ones(4)))
    graphs.attach(as_worker(pipeline, manager), "denoiser", module, tracer)
    for _ in range(3):
        pipeline.forward(None)
    replays, manager._lora_modules["to_q"] = tracer.replays, object()
    pipeline.forward(None)
    assert tracer.replays == replays > 0


def test_numbers_become_tensors_without_a_copy_from_the_host():
    with ScalarsOnDevice(), Trace() as trace:
        made = torch.tensor(0.5, device="cpu", dtype=torch.bfloat16)
    assert (made.item(), made.shape, made.dtype) == (0.5, (), torch.bfloat16)
    operations = {operation[0] for operation in trace.operations}
    assert operations - {torch.ops.aten.detach.default} == {torch.ops.aten.full.default}


def test_no_larger_shape_is_captured_after_one_that_gained_nothing():
    tracer = Tracer(gain=1)
    replayer = replayer_for(denoise, tracer)
    for rows in (5, 5, 6, 6, 4, 4):
        render(replayer, rows)
    assert tracer.records == 2


def test_a_shape_is_captured_when_it_comes_again():
    tracer = Tracer()
    replayer = replayer_for(denoise, tracer)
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
    replayer = replayer_for(denoise, tracer)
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

    replayer = replayer_for(forward, Tracer())
    for _ in range(3):
        render(replayer, timesteps=timesteps, forward=forward)
    assert "a replay differed" in caplog.text


def test_an_argument_that_a_graph_cannot_follow_runs_plainly():
    tracer = Tracer()
    replayer = replayer_for(denoise, tracer)
    assert not any(is_replayed(replayer, tracer, cache=object()) for _ in range(3))


@pytest.mark.parametrize(("size", "most"), [(1, rules.MOST_GRAPHS), (30, 3)])
def test_graphs_are_bounded_and_idle_ones_make_room(size, most):
    tracer = Tracer(size=size)
    replayer = replayer_for(denoise, tracer)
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
    replayer = replayer_for(denoise, tracer)
    assert [is_replayed(replayer, tracer, rows=1) for _ in range(2)][-1]
    tracer.size = 80
    assert not any(is_replayed(replayer, tracer, rows=2) for _ in range(rules.IDLE_RENDERS + 2))
    assert is_replayed(replayer, tracer, rows=2)
    assert tracer.records == 3


def test_a_render_that_runs_out_of_memory_frees_the_graphs():
    def forward(fault):
        module(torch.ones(4))
        if fault:
            raise fault

    module, pipeline, tracer = torch.nn.Tanh(), SimpleNamespace(forward=forward), Tracer()
    graphs.attach(as_worker(pipeline), "denoiser", module, tracer)
    for _ in range(3):
        pipeline.forward(None)
    with pytest.raises(torch.OutOfMemoryError):
        pipeline.forward(torch.OutOfMemoryError())
    replays = tracer.replays
    pipeline.forward(None)
    assert tracer.replays == replays > 0
