"""Fuses adapters into the weights in place. The model's modules never change, so nothing is recompiled."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from omni_sm_serve.adapters.files import used_files
from omni_sm_serve.adapters.stack import Member, members_in
from omni_sm_serve.plugin_api import PROBE_ADAPTER
from omni_sm_serve.plugins.lora import dora, memory
from omni_sm_serve.plugins.lora.arithmetic import Adder, factor_dtype
from omni_sm_serve.plugins.lora.checkpoint_map import CheckpointMap
from omni_sm_serve.plugins.lora.reader import Reader
from omni_sm_serve.plugins.lora.terms import Matrix, Term
from omni_sm_serve.plugins.lora.weight_slices import Placed, SliceFinder, WeightSlice

_MOST_CACHED = 256
_PROBED_LAYERS = 6


@dataclass(frozen=True)
class _Loaded:
    terms: list[tuple[WeightSlice, Term]]
    size: int


class FusedManager:
    """Stands in for the engine's DiffusionLoRAManager."""

    def __init__(
        self,
        model: CheckpointMap,
        reader: Reader,
        device: torch.device,
        dtype: torch.dtype,
        prompts: Any,
        distilled: Placed,
    ) -> None:
        """Takes in `prompts` the engine's cache of prompt embeddings, if it has one.

        `distilled` has the terms that are in the weights for good, which a DoRA must not take for the checkpoint's.
        """
        self._distilled = distilled
        self.reader = reader
        self.pipeline = model.pipeline
        self._model = model
        self._slices = SliceFinder(model)
        self._device = device
        self._dtype = factor_dtype(dtype)
        self._adder = Adder(device, dtype)
        self._prompts = prompts
        limit = memory.cache_bytes()
        self._cache: LRUCache[int, _Loaded] = LRUCache(
            limit, lambda it: min(limit, max(it.size, limit // _MOST_CACHED))
        )
        self._originals: dict[WeightSlice, Tensor] = {}
        self._changed: set[WeightSlice] = set()
        self._active: tuple[int, float] | None = None
        # This becomes true once any adapter has changed a text encoder.
        self.reach_text_encoder = False

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def set_active_adapter(self, lora_request: Any, lora_scale: float = 1.0) -> None:
        wanted = (lora_request.lora_int_id, lora_scale) if lora_request and lora_scale else None
        if wanted == self._active and (wanted or not self._changed):
            return
        terms = self._terms(lora_request, lora_scale) if wanted else {}
        self._active = None
        try:
            self._write(terms)
        except BaseException:
            self._write({})
            raise
        self._active = wanted

    set_request_adapter = set_active_adapter  # later engines call it by this name

    def _terms(self, request: Any, scale: float) -> Placed:
        terms: Placed = {}
        for member in members_in(request.lora_path, request.lora_int_id):
            for place, term in self._load(member).terms if member.scale else ():
                terms.setdefault(place, []).append(term.scaled(member.scale * scale))
        return dora.with_gains(terms, self._originals, self._distilled, self._device)

    def _write(self, terms: Placed) -> None:
        """Sets the weights to the originals plus `terms`.

        It always starts from the originals: subtracting an adapter would not give the same bits back.
        """
        stale = self._changed.difference(terms)
        self._changed.update(terms)
        if any(place.name.startswith("text_encoder") for place in self._changed):
            self.reach_text_encoder = True
            if self._prompts is not None:
                self._prompts.clear()
        for place in stale:
            place.weights.copy_(self._originals[place], non_blocking=True)
        self._changed -= stale
        for place, own in terms.items():
            self._adder.add(place.weights, self._originals[place], own, place.seed, self._distilled.get(place, ()))

    def _load(self, member: Member) -> _Loaded:
        loaded: _Loaded | None = self._cache.get(member.id)
        if loaded:
            return loaded
        # The tensors are briefly held twice: as they were read, and in the kernel's layout.
        size = 2 * sum(Path(file).stat().st_size for file in used_files(member.path))
        device = self._device if memory.has_room(self._device, size) else memory.HOST
        if member.path == PROBE_ADAPTER:
            named = [pair for pair in _probe_terms(self._model, device, self._dtype) if self._slices.cuts(pair[0])]
        else:
            named = self.reader.read(member.path, member.id, device, self._dtype)
        terms = list(self._slices.place(named))
        # No slice is changed before its original is saved, so these still hold the original weights.
        if new := list(dict.fromkeys(place for place, _ in terms if place not in self._originals)):
            self._originals.update(zip(new, memory.keep([place.weights for place in new], self._device), strict=True))
        tensors = [tensor for _, term in terms for tensor in term.product.tensors]
        self._cache[member.id] = loaded = _Loaded(terms, sum(tensor.nbytes for tensor in tensors))
        return loaded

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def add_adapter(self, lora_request: Any) -> bool:
        is_new = lora_request.lora_int_id not in self._cache
        for member in members_in(lora_request.lora_path, lora_request.lora_int_id):
            self._load(member)
        return is_new

    def remove_adapter(self, adapter_id: int) -> bool:
        if self._active and self._active[0] == adapter_id:
            self.set_active_adapter(None)
        return self._cache.pop(adapter_id, None) is not None

    def list_adapters(self) -> list[int]:
        return list(self._cache)

    def pin_adapter(self, adapter_id: int) -> bool:
        """Returns False, as nothing is pinned. An adapter that was evicted from the cache is read again."""
        return False

    def close(self) -> None:
        """Frees the adapters and the original weights, as the worker shuts down."""
        self._cache.clear()
        self._originals.clear()
        self._distilled.clear()


def _probe_terms(model: CheckpointMap, device: torch.device, dtype: torch.dtype) -> list[tuple[str, Term]]:
    """Makes the adapter of the start-up proof: a random change of rank one to a few layers all over each denoiser."""
    random = torch.Generator().manual_seed(0)
    terms = []
    for denoiser in model.names.denoisers:
        layers = model.pipeline.get_submodule(denoiser).named_modules(prefix=denoiser)
        linear = [name for name, layer in layers if name in model.linears or isinstance(layer, torch.nn.Linear)]
        for layer in linear[:: max(1, len(linear) // _PROBED_LAYERS)]:
            rows, columns = model.shapes[name := f"{layer}.weight"]
            up, down = (torch.randn(size, generator=random).to(device, dtype) for size in ((rows, 1), (1, columns)))
            terms.append((name, Term(name, Matrix(up, down), columns**-0.5)))
    return terms
