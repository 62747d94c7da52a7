"""Decides which calls of a module get a CUDA graph, and verifies each graph against the plain call."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from omni_sm_serve.logs import log
from omni_sm_serve.plugins.speedups.state import StateCheck, StateError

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
    """Holds a captured call. `replay` reads the tensors that the call read, and writes those in `output`."""

    replay: Callable[[], object]
    output: Any
    size: int


class Recorder(Protocol):
    budget: int

    def record(self, call: Callable[[], Any]) -> Recording: ...

    def timed(self, call: Callable[[], Any]) -> tuple[Any, float]: ...

    def release(self) -> None:
        """Gives back the memory of the recordings that were dropped."""


@dataclass(frozen=True)
class Inputs:
    """Holds a call's arguments as one list, however they are nested."""

    leaves: list[Any]
    structure: Any

    @classmethod
    def of(cls, arguments: tuple[Any, ...], options: dict[str, Any]) -> Self:
        return cls(*tree_flatten((arguments, options)))

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def key(self, describe: Callable[[Tensor], Hashable]) -> Hashable | None:
        """Returns what tells this call from others, or None if an argument is an object that might hold state."""
        if not self.tensors or not all(map(_is_plain, self.leaves)):
            return None
        return self.structure, *(describe(leaf) if torch.is_tensor(leaf) else repr(leaf) for leaf in self.leaves)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(tree_map_only(Tensor, change, self.leaves), self.structure)

    def given_to(self, function: Callable[..., Any]) -> Any:
        arguments, options = tree_unflatten(self.leaves, self.structure)
        return function(*arguments, **options)


def copy_of(result: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, result)


def holds_only_tensors(result: Any) -> bool:
    return all(leaf is None or torch.is_tensor(leaf) for leaf in tree_leaves(result))


@dataclass
class _Graph:
    recording: Recording
    inputs: Inputs
    last_render: int
    replays: int = 0

    def run(self, inputs: Inputs) -> Any:
        for own, tensor in zip(self.inputs.tensors, inputs.tensors, strict=True):
            own.copy_(tensor)
        self.recording.replay()
        return copy_of(self.recording.output)


class Replayer:
    """Stands in for a module's `forward`. Weights keep their addresses, so one graph serves every fused adapter."""

    def __init__(self, name: str, module: Any, recorder: Recorder) -> None:
        functools.update_wrapper(self, module.forward, updated=())  # some pipelines read its signature
        self._name = name
        self._forward = module.forward
        self._state = StateCheck(module)
        self._recorder = recorder
        self._render = 0
        self._graphs: dict[Hashable, _Graph] = {}
        # The first render in which a shape may be captured.
        self._due: LRUCache[Hashable, float] = LRUCache(_REMEMBERED_SHAPES)
        # The structures of arguments with which the module has been seen to keep no state.
        self._stateless: set[Hashable] = set()
        # The fewest input values with which a graph has gained nothing. With more, the GPU is no less busy.
        self._useless_from = float("inf")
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
            log.warning("The CUDA graphs of %s are dropped, because a request ran out of GPU memory.", self._name)
            self._due.update(dict.fromkeys(self._graphs, self._render + IDLE_RENDERS))
            self._graphs.clear()
            self._recorder.release()

    def stop(self, reason: str) -> None:
        if not self._stopped:
            level = log.warning if self._graphs else log.info
            level("The %s gets no CUDA graphs from now on, because %s.", self._name, reason)
            self._stopped = True
            self._graphs.clear()

    def _drop(self, keys: list[Hashable]) -> None:
        for key in keys:
            del self._graphs[key]
            self._due.pop(key, None)
        self._lacked_room = False
        self._recorder.release()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._stopped:
            return self._forward(*arguments, **options)
        inputs = Inputs.of(arguments, options)
        key = inputs.key(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
        if key in self._graphs:
            return self._replay(self._graphs[key], inputs)
        result = self._forward(*arguments, **options)
        # A capture costs about six calls, so a shape that comes only once never gets one.
        is_due = key and self._due.setdefault(key, self._render + 1) <= self._render
        if is_due and self._has_room() and _size_of(inputs) < self._useless_from and holds_only_tensors(result):
            self._try_capture(key, inputs)
        return result

    def _has_room(self) -> bool:
        """Returns whether the budget has room for one more graph as large as the largest."""
        sizes = [graph.recording.size for graph in self._graphs.values()]
        return len(sizes) < MOST_GRAPHS and sum(sizes) + max(sizes, default=0) <= self._recorder.budget

    def _replay(self, graph: _Graph, inputs: Inputs) -> Any:
        graph.last_render = self._render
        graph.replays += 1
        output = graph.run(inputs)
        if graph.replays not in _CHECKED_REPLAYS:
            return output
        plain = inputs.given_to(self._forward)
        if _agree(output, plain):
            return output  # so that a seed gives the same image whether or not a replay is checked
        self.stop("a replay differed from the plain result")
        return plain

    def _try_capture(self, key: Hashable, inputs: Inputs) -> None:
        self._due[key] = float("inf")
        try:
            if inputs.structure not in self._stateless:
                self._state.run(lambda: inputs.given_to(self._forward), inputs.tensors)
                self._stateless.add(inputs.structure)
            self._capture(key, inputs)
        except StateError as error:
            self.stop(str(error))
        except torch.OutOfMemoryError:
            self._postpone(key, inputs, "the GPU has no room for it")
        except Exception as error:  # whatever the model's kernels cannot do under capture
            self.stop(f"a capture failed ({error!r:.300})")
        if key not in self._graphs:
            self._recorder.release()

    def _capture(self, key: Hashable, inputs: Inputs) -> None:
        own, trial = inputs.mapped(Tensor.clone), inputs.mapped(_altered)
        expected, plain_seconds = self._recorder.timed(lambda: trial.given_to(self._forward))
        graph = _Graph(self._recorder.record(lambda: own.given_to(self._forward)), own, self._render)
        size = graph.recording.size
        if size + sum(other.recording.size for other in self._graphs.values()) > self._recorder.budget:
            self._postpone(key, inputs, f"its {size / 1e6:.0f} MB do not fit the budget")
            return
        replayed, seconds = self._recorder.timed(lambda: graph.run(trial))
        if not _agree(replayed, expected):
            self.stop("a replay differed from the plain result")
            return
        # The better of two: the engine's other threads can delay one, and the first replay also uploads the graph.
        plain_seconds = min(plain_seconds, self._recorder.timed(lambda: trial.given_to(self._forward))[1])
        gain = plain_seconds / min(seconds, self._recorder.timed(lambda: graph.run(trial))[1])
        if gain < _LEAST_GAIN:
            self._useless_from = _size_of(inputs)
            log.info("No CUDA graph for %s: it ran at %.2f times the plain speed.", self._describe(inputs), gain)
            return
        self._graphs[key] = graph
        described = self._describe(inputs)
        log.info("A CUDA graph for %s takes %.0f MB, and runs %.2f times as fast.", described, size / 1e6, gain)

    def _postpone(self, key: Hashable, inputs: Inputs, reason: str) -> None:
        log.info("No CUDA graph for %s for now: %s.", self._describe(inputs), reason)
        self._lacked_room = True
        self._due[key] = self._render + IDLE_RENDERS + 1  # by then, idle graphs have made room

    def _describe(self, inputs: Inputs) -> str:
        return f"the {self._name} at " + "x".join(map(str, inputs.tensors[0].shape))


def _is_plain(leaf: object) -> bool:
    return leaf is None or isinstance(leaf, Tensor | int | float | str)


def _size_of(inputs: Inputs) -> int:
    return sum(tensor.numel() for tensor in inputs.tensors)


def _altered(tensor: Tensor) -> Tensor:
    """Returns other values that the model still accepts, be they latents, a timestep, tokens, positions or a mask."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor * 0.75 + 0.125
    if tensor.dtype is not torch.bool and tensor.max() > 1:
        return tensor // 2
    mask = tensor.clone()
    last = mask[..., -1] if mask.ndim else mask
    last.copy_(last == 0)
    return mask


def _agree(replayed: Any, plain: Any) -> bool:
    def is_close(one: Tensor, other: Tensor) -> bool:
        largest = other.nan_to_num(0, 0, 0).abs().max().item()
        return bool(torch.allclose(one, other, rtol=0, atol=TOLERANCE * largest, equal_nan=True))

    pairs = zip(tree_leaves(replayed), tree_leaves(plain), strict=True)
    return all(is_close(one, other) for one, other in pairs if one is not None)
