"""Spares a text encoder the work whose result is not used or is already known."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from omni_sm_serve.plugins.diffusion import components
from omni_sm_serve.plugins.speedups import renders
from omni_sm_serve.plugins.speedups.replayer import Inputs, copy_of, holds_only_tensors
from omni_sm_serve.protocol.limits import MIB

# Lengths are rounded up to one of these, so that a few graphs serve all prompts. A GPU is no faster with fewer tokens.
_LENGTHS = (64, 128, 256, 512, 1024)
_REMEMBERED_BYTES = 16 * MIB


def drop_padding(worker: Any) -> None:
    """Encodes a prompt without its padding, which then gets zeros. The pipeline must mask or drop those positions."""
    for encoder in components.text_encoders(worker.model_runner.pipeline).values():
        encoder.forward = functools.wraps(encoder.forward, updated=())(functools.partial(_unpadded, encoder.forward))


def _unpadded(encode: Callable[..., Any], input_ids: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    padded = length = input_ids.shape[1]
    if attention_mask is not None:
        unused = int((attention_mask.any(0).flip(0).cumsum(0) == 0).sum())
        length = next((length for length in _LENGTHS if padded - unused <= length <= padded), padded)
        attention_mask = attention_mask[:, :length].contiguous()
    result = encode(input_ids[:, :length].contiguous(), attention_mask=attention_mask, **options)
    return tree_map_only(Tensor, lambda states: torch.nn.functional.pad(states, (0, 0, 0, padded - length)), result)


def remember_negative_prompts(worker: Any) -> str | None:
    encoders = components.text_encoders(worker.model_runner.pipeline)
    for encoder in encoders.values():
        memory = _NegativePrompts(encoder.forward, worker)
        encoder.forward = functools.wraps(encoder.forward, updated=())(functools.partial(memory.encode))
        renders.around(worker.model_runner.pipeline, memory.render)
    return None if encoders else "the pipeline has no such module under a usual name"


class _NegativePrompts:
    """Keeps the results of each render's later calls. Its first is for the prompt, which seldom comes again."""

    def __init__(self, encode: Callable[..., Any], worker: Any) -> None:
        self._encode, self._worker = encode, worker
        self._results: LRUCache[Hashable, Any] = LRUCache(_REMEMBERED_BYTES, _bytes_in)
        self._calls = 0

    @contextlib.contextmanager
    def render(self, _: object) -> Iterator[None]:
        self._calls = 0
        yield

    def encode(self, *arguments: Any, **options: Any) -> Any:
        self._calls += 1
        if self._calls == 1 or self._may_have_changed() or not (key := _key_of(Inputs.of(arguments, options))):
            return self._encode(*arguments, **options)
        if key in self._results:
            return copy_of(self._results[key])
        result = self._encode(*arguments, **options)
        if holds_only_tensors(result) and _bytes_in(result) <= _REMEMBERED_BYTES:
            self._results[key] = copy_of(result)
        return result

    def _may_have_changed(self) -> bool:
        return getattr(self._worker.lora_manager, "reach_text_encoder", False) or renders.has_lora_layers(self._worker)


def _key_of(inputs: Inputs) -> Hashable | None:
    if any(tensor.is_floating_point() for tensor in inputs.tensors):  # such as an image
        return None
    return inputs.key(lambda tensor: (tensor.shape, tensor.cpu().numpy().tobytes()))


def _bytes_in(result: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(result) if leaf is not None)
