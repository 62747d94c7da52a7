"""Applies adapters through the engine's LoRA layers, for weights that cannot be changed in place."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights, PackedLoRALayerWeights
from vllm.lora.peft_helper import PEFTHelper
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear
from vllm_omni.diffusion.lora.manager import DiffusionLoRAManager

from omni_sm_serve.adapters.names import DENOISERS
from omni_sm_serve.adapters.stack import members_in
from omni_sm_serve.plugins.lora.checkpoint_map import CheckpointMap, Feed
from omni_sm_serve.plugins.lora.memory import HOST
from omni_sm_serve.plugins.lora.reader import Reader
from omni_sm_serve.plugins.lora.terms import Hadamard, Kronecker, Term

_SHARDS: dict[str | int, int] = {"q": 0, "k": 1, "v": 2}
_METHODS: dict[type, str] = {Hadamard: "LoHa", Kronecker: "LoKr"}


class LayeredManager(DiffusionLoRAManager):  # type: ignore[misc]
    """Replaces the engine's adapter loader: the plugin reads each adapter and maps it to the engine's layers."""

    def __init__(self, model: CheckpointMap, reader: Reader, device: torch.device, config: Any) -> None:
        super().__init__(model.pipeline, device, config.dtype, config.max_cpu_loras)
        self.reader = reader
        self._model = model
        # Otherwise the LoRA buffers are made where an offloaded layer lies at that moment, and stay on the host.
        self._resident_lora_device = device

    def _load_adapter(self, lora_request: Any) -> tuple[LoRAModel, PEFTHelper]:
        layers: dict[str, dict[int, list[Term]]] = {}
        for name, term in self._terms(lora_request):
            for feed in self._model.feeds[name]:
                layer = self._layer_of(feed, term)
                for index, part in self._slices(layer, feed, term.cut(feed.rows)):
                    layers.setdefault(layer, {}).setdefault(index, []).append(part)
        rank = max(sum(map(_rank, terms)) for own in layers.values() for terms in own.values())
        config = PEFTHelper(r=rank, lora_alpha=rank, target_modules=f"^(?:{'|'.join(map(re.escape, layers))})$")
        self._replace_layers_with_lora(config)
        for layer, slices in layers.items():
            if getattr(self._lora_modules.get(layer), "n_slices", 0) != len(self._sizes(layer)):
                raise _needs_fusing(next(iter(slices.values()))[0])
        loras = {layer: self._weights(layer, slices, rank) for layer, slices in layers.items()}
        return LoRAModel(lora_request.lora_int_id, rank, loras), config

    def _terms(self, request: Any) -> Iterator[tuple[str, Term]]:
        for member in members_in(request.lora_path, request.lora_int_id):
            for name, term in self.reader.read(member.path, member.id, HOST, torch.float32):
                yield name, term.scaled(member.scale)

    def _layer_of(self, feed: Feed, term: Term) -> str:
        layer = feed.parameter.removesuffix(".weight")
        if layer not in self._model.linears or layer.partition(".")[0] not in DENOISERS:
            raise _needs_fusing(term)
        return layer

    def _sizes(self, layer: str) -> list[int]:
        """Returns the number of rows in each slice of the engine's LoRA layer."""
        linear = self._model.linears[layer]
        is_packed = isinstance(linear, (QKVParallelLinear, MergedColumnParallelLinear))
        return list(linear.output_sizes) if is_packed else [linear.output_size]

    def _slices(self, layer: str, feed: Feed, term: Term) -> Iterator[tuple[int, Term]]:
        if feed.shard is not None:
            yield (feed.shard if isinstance(feed.shard, int) else _SHARDS[feed.shard]), term
            return
        if sum(self._sizes(layer)) != len(_factors(term)[0]):
            raise _needs_fusing(term)
        yield from enumerate(term.cut(slice(*ends)) for ends in pairwise(accumulate(self._sizes(layer), initial=0)))

    def _weights(self, layer: str, slices: dict[int, list[Term]], rank: int) -> Any:
        """Returns one layer's LoRA weights. Alpha equals the rank, so that the engine does not scale them again."""
        count = len(self._sizes(layer))
        pairs = [self._concatenate(slices[index]) if index in slices else (None, None) for index in range(count)]
        if count == 1:
            return LoRALayerWeights(layer, rank, rank, *pairs[0])
        downs, ups = map(list, zip(*pairs, strict=True))
        return PackedLoRALayerWeights(layer, rank, [rank] * count, downs, ups, [1.0] * count)

    def _concatenate(self, terms: list[Term]) -> tuple[Tensor, Tensor]:
        down = torch.cat([_factors(term)[1] for term in terms])
        up = torch.cat([_factors(term)[0] * term.strength for term in terms], 1)
        return down.to(self.dtype), up.to(self.dtype)


def _factors(term: Term) -> tuple[Tensor, Tensor]:
    """Returns up and down, and raises for a term that is not a plain LoRA."""
    if term.low_rank is None:
        raise _needs_fusing(term)
    return term.low_rank


def _rank(term: Term) -> int:
    return len(_factors(term)[1])


def _needs_fusing(term: Term) -> ValueError:
    method = "DoRA" if term.dora else _METHODS.get(type(term.product))
    fault = "is for weights that the engine's LoRA layers do not reach"
    if method:
        fault = f"is part of a {method}, which the engine's LoRA layers cannot hold"
    return ValueError(
        f"the tensor {term.key} {fault}, and this model's weights cannot be changed in place (the log says why)"
    )
