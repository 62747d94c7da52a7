"""Real CUDA graphs, on a small stand-in for a denoiser. Needs only PyTorch and a GPU."""

import threading

import pytest
import torch

from omni_sm_serve.plugins.speedups.cuda import CudaRecorder
from omni_sm_serve.plugins.speedups.replayer import Replayer


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(200)))
        self.calls = []
        self.meanwhile = lambda _: None

    def forward(self, hidden_states, timestep, return_dict):
        self.calls.append(None)
        self.meanwhile(timestep)
        for layer in self.layers:
            hidden_states = hidden_states + 0.05 * layer(hidden_states) * timestep
        return (hidden_states,)


@pytest.fixture
def denoiser():
    with torch.inference_mode():
        yield Denoiser().cuda()


def replayer_for(denoiser):
    return Replayer("denoiser", denoiser, CudaRecorder(torch.device("cuda", 0), 0.1))


def render(replayer, denoiser, rows=8):
    """Checks three steps, and returns how often the replayer ran Python for them."""
    replayer.begin_render()
    before = len(denoiser.calls)
    for _ in range(3):
        inputs = {"hidden_states": torch.randn(rows, 64, device="cuda"), "timestep": torch.rand(1, device="cuda")}
        assert torch.equal(replayer(**inputs, return_dict=False)[0], denoiser(**inputs, return_dict=False)[0])
    return len(denoiser.calls) - before - 3


def test_a_replay_follows_inputs_and_weights(denoiser):
    replayer = replayer_for(denoiser)
    for _ in range(2):
        render(replayer, denoiser)
    denoiser.layers[3].weight.mul_(2)
    assert render(replayer, denoiser) == 0


def test_a_failed_capture_leaves_the_gpu_usable(denoiser, caplog):
    caplog.set_level("INFO")
    denoiser.meanwhile = lambda timestep: timestep.item()
    replayer = replayer_for(denoiser)
    assert [render(replayer, denoiser) for _ in range(3)][-1] == 3
    assert "a capture failed" in caplog.text
    large = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    del large
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30


def test_a_capture_without_memory_costs_only_its_own_shape(denoiser, caplog):
    caplog.set_level("INFO")
    capturing = torch.cuda.is_current_stream_capturing
    denoiser.meanwhile = lambda _: torch.empty(2**40 if capturing() else 1, device="cuda")
    replayer = replayer_for(denoiser)
    assert [render(replayer, denoiser) for _ in range(3)][-1] == 3
    assert "no room" in caplog.text
    denoiser.meanwhile = lambda _: None
    assert [render(replayer, denoiser, rows=16) for _ in range(3)][-1] == 0


def test_a_dropped_graph_frees_its_memory_and_leaves_the_others_right(denoiser):
    denoiser.meanwhile = lambda _: torch.empty(2**28, dtype=torch.uint8, device="cuda")
    first, second = replayer_for(denoiser), replayer_for(denoiser)
    for replayer in (first, first, second, second):
        render(replayer, denoiser)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    del first
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**28
    assert render(second, denoiser) == 0


def test_another_thread_may_fetch_an_image_during_a_capture(denoiser):
    image, fetched = torch.ones(3, 64, 64, device="cuda"), []

    def fetch(_):
        thread = threading.Thread(target=lambda: fetched.append((image / 2).cpu().sum().item()))
        thread.start()
        thread.join()

    denoiser.meanwhile = fetch
    replayer = replayer_for(denoiser)
    assert [render(replayer, denoiser) for _ in range(3)][-1] == 0
    assert fetched == [3 * 64 * 32] * len(denoiser.calls)
