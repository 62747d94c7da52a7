"""Decides which calls of a denoiser get a CUDA graph, and verifies each graph against the plain call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from cachetools import LRUCache
from torch import Tensor

from omni_sm_serve.logs import log

Inputs = dict[str, Any]

MOST_GRAPHS = 16
# A graph that this many renders have not needed makes room for another.
IDLE_RENDERS = 256
# The largest difference from the plain result, over that result's largest value: about one step of bfloat16.
TOLERANCE = 0.005
_LEAST_GAIN = 1.01
# The replays that are compared with the plain result, besides the trial.
_CHECKED_REPLAYS = frozenset(10**power for power in range(9))
_REMEMBERED_SHAPES = 1024


@dataclass(frozen=True)
class Recording:
    """Holds a captured call. `replay` reads the tensors that the call read, and writes `output`."""

    replay: Callable[[], object]
    output: Tensor
    size: int


class Recorder(Protocol):
    budget: int

    def record(self, call: Callable[[], Tensor]) -> Recording: ...

    def timed(self, call: Callable[[], Tensor]) -> tuple[Tensor, float]: ...

    def release(self) -> None:
        """Gives back the memory of the recordings that were dropped."""


@dataclass
class _Graph:
    recording: Recording
    inputs: Inputs
    last_render: int
    replays: int = 0

    def run(self, inputs: Inputs) -> Tensor:
        for name, tensor in _tensors(inputs).items():
            self.inputs[name].copy_(tensor)
        self.recording.replay()
        return self.recording.output.clone()


class Replayer:
    """Stands in for a denoiser's `forward`. Weights keep their addresses, so one graph serves every fused adapter."""

    def __init__(self, forward: Callable[..., Any], recorder: Recorder) -> None:
        self._forward = forward
        self._recorder = recorder
        self._render = 0
        self._graphs: dict[Hashable, _Graph] = {}
        # The first render in which a shape may be captured.
        self._due: LRUCache[Hashable, float] = LRUCache(_REMEMBERED_SHAPES)
        self._stopped = False
        self._lacked_room = False

    def begin_render(self) -> None:
        self._render += 1
        idle = [key for key, graph in self._graphs.items() if self._render - graph.last_render > IDLE_RENDERS]
        if idle and (self._lacked_room or not self._has_room()):
            self._drop(idle)

    def give_back_memory(self) -> None:
        """Drops all graphs, after a request has run out of GPU memory."""
        if self._graphs:
            log.warning("All CUDA graphs are dropped, because a request ran out of GPU memory.")
            self._due.update(dict.fromkeys(self._graphs, self._render + IDLE_RENDERS))
            self._graphs.clear()
            self._recorder.release()

    def _drop(self, keys: list[Hashable]) -> None:
        for key in keys:
            del self._graphs[key]
            self._due.pop(key, None)
        self._lacked_room = False
        self._recorder.release()

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        key = None if arguments or self._stopped else _graph_key(inputs)
        if key in self._graphs:
            return (self._replay(self._graphs[key], inputs),)
        result = self._forward(*arguments, **inputs)
        # A capture costs about six calls, so a shape that comes only once never gets one.
        if key and self._due.setdefault(key, self._render + 1) <= self._render and self._has_room():
            self._try_capture(key, inputs)
        return result

    def _predict(self, inputs: Inputs) -> Tensor:
        return self._forward(**inputs)[0]

    def _has_room(self) -> bool:
        """Returns whether the budget has room for one more graph as large as the largest."""
        sizes = [graph.recording.size for graph in self._graphs.values()]
        return len(sizes) < MOST_GRAPHS and sum(sizes) + max(sizes, default=0) <= self._recorder.budget

    def _replay(self, graph: _Graph, inputs: Inputs) -> Tensor:
        graph.last_render = self._render
        graph.replays += 1
        output = graph.run(inputs)
        if graph.replays not in _CHECKED_REPLAYS:
            return output
        plain = self._predict(inputs)
        if _agree(output, plain):
            return output  # so that a seed gives the same image whether or not a replay is checked
        self._stop("a replay differed from the plain result")
        return plain

    def _try_capture(self, key: Hashable, inputs: Inputs) -> None:
        self._due[key] = float("inf")
        try:
            self._capture(key, inputs)
        except torch.OutOfMemoryError:
            self._postpone(key, inputs, "the GPU has no room for it")
        except Exception as error:  # whatever the model's kernels cannot do under capture
            self._stop(f"a capture failed ({error!r:.300})")
        if key not in self._graphs:
            self._recorder.release()

    def _capture(self, key: Hashable, inputs: Inputs) -> None:
        own = inputs | {name: tensor.clone() for name, tensor in _tensors(inputs).items()}
        trial = inputs | {name: _altered(tensor) for name, tensor in _tensors(inputs).items()}
        expected, plain_seconds = self._recorder.timed(lambda: self._predict(trial))
        graph = _Graph(self._recorder.record(lambda: self._predict(own)), own, self._render)
        size = graph.recording.size
        if size + sum(other.recording.size for other in self._graphs.values()) > self._recorder.budget:
            self._postpone(key, inputs, f"its {size / 1e6:.0f} MB do not fit the budget")
            return
        replayed, seconds = self._recorder.timed(lambda: graph.run(trial))
        if not _agree(replayed, expected):
            self._stop("a replay differed from the plain result")
            return
        # The better of two: the engine's other threads can delay one, and the first replay also uploads the graph.
        plain_seconds = min(plain_seconds, self._recorder.timed(lambda: self._predict(trial))[1])
        gain = plain_seconds / min(seconds, self._recorder.timed(lambda: graph.run(trial))[1])
        if gain < _LEAST_GAIN:
            log.info("No CUDA graph for %s: it ran at %.2f times the plain speed.", _describe(inputs), gain)
            return
        self._graphs[key] = graph
        log.info("A CUDA graph for %s takes %.0f MB, and runs %.2f times as fast.", _describe(inputs), size / 1e6, gain)

    def _postpone(self, key: Hashable, inputs: Inputs, reason: str) -> None:
        log.info("No CUDA graph for %s for now: %s.", _describe(inputs), reason)
        self._lacked_room = True
        self._due[key] = self._render + IDLE_RENDERS + 1  # by then, idle graphs have made room

    def _stop(self, reason: str) -> None:
        log.warning("CUDA graphs are off from now on, because %s.", reason)
        self._stopped = True
        self._graphs.clear()


def _graph_key(inputs: Inputs) -> Hashable | None:
    """Returns all that a graph holds fixed, or None if an argument cannot be copied into a graph."""
    if inputs.get("return_dict", True):
        return None
    parts: list[Hashable] = []
    for name, value in inputs.items():
        if torch.is_tensor(value):
            parts.append((name, value.shape, value.stride(), value.dtype, value.device))
        elif value is None or isinstance(value, bool):
            parts.append((name, value))
        elif value != {}:
            return None
    return tuple(parts)


def _tensors(inputs: Inputs) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if torch.is_tensor(value)}


def _altered(tensor: Tensor) -> Tensor:
    """Returns other values that the model still accepts, be they latents, a timestep or positions."""
    return tensor * 0.75 + 0.125 if tensor.is_floating_point() else tensor // 2


def _agree(replayed: Tensor, plain: Tensor) -> bool:
    largest = plain.nan_to_num(0, 0, 0).abs().max().item()
    return bool(torch.allclose(replayed, plain, rtol=0, atol=TOLERANCE * largest, equal_nan=True))


def _describe(inputs: Inputs) -> str:
    return "latents of " + "x".join(map(str, inputs["hidden_states"].shape))
