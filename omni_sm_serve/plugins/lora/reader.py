"""Reads an adapter's files into terms for the model's parameters.

Any fault raises ValueError, so that no adapter is applied in part.
"""

import pickle
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from vllm.lora.utils import get_adapter_absolute_path

from omni_sm_serve.adapters.deltas import Delta, Factor, read_deltas, size_of
from omni_sm_serve.adapters.experts import Expert
from omni_sm_serve.adapters.files import WeightsFile, cache_id, read_header, weights_files
from omni_sm_serve.adapters.names import DENOISERS, Portion, no_place
from omni_sm_serve.adapters.strength import Strengths
from omni_sm_serve.logs import log
from omni_sm_serve.plugins.lora.checkpoint_map import CheckpointMap
from omni_sm_serve.plugins.lora.language_model import runs_in_earlier_stage
from omni_sm_serve.plugins.lora.terms import Dora, Hadamard, Kronecker, Magnitudes, Matrix, Product, Rows, Term, Window

_BLOCK_NUMBER = re.compile(r"(?<=blocks[._])\d+")


class Reader:
    """Reads and validates adapters for one model, and refuses files that changed after they were verified."""

    def __init__(self, model: CheckpointMap, config: Any) -> None:
        self._names, self._pipeline, self._config = model.names, model.pipeline, config
        # The gateway's ids come from the files' times, which differ between hosts. So this worker keeps its own.
        self._pinned: dict[int, int] = {}

    def pin(self, path: str, adapter_id: int) -> bool:
        """Notes the files' current state for this id, so that a later change is refused. Returns whether it differs."""
        before, self._pinned[adapter_id] = self._pinned.get(adapter_id), cache_id(path)
        return before not in (None, self._pinned[adapter_id])

    def read(
        self, path: str, adapter_id: int, device: torch.device, dtype: torch.dtype, expert: Expert | None = None
    ) -> list[tuple[str, Term]]:
        """Returns each term of the adapter, with its parameter's name in the checkpoint.

        `expert` is the one that it must be for.
        """
        try:
            local = get_adapter_absolute_path(path)
        except Exception as error:  # the hub's clients have errors of their own
            raise ValueError(f"it cannot be downloaded ({error!r:.300})") from None
        expected = self._pinned.get(adapter_id) or cache_id(path)
        try:
            files = weights_files(Path(local), label=Path(path).name)
            if expert:
                if any(file.expert not in (None, expert) for file in files):
                    raise ValueError(
                        f"{path} stands in the place of the expert for {expert} noise, but names the other"
                    )
                files = [replace(file, expert=expert) for file in files]
            if len(files) > len(self._names.denoisers):
                raise ValueError("it has a file for each of two experts, but the engine has loaded only one")
            terms = [term for file in files for term in self._read_file(file, device, dtype)]
        finally:  # changed files would be the cause of any other error
            if cache_id(path) != expected:
                raise ValueError(f"the files in {path} have changed or gone since they were checked")
        if not any(_has_effect(term) for _, term in terms):
            raise ValueError("it has no effect: all its changes are zero")
        return terms

    def _read_file(self, file: WeightsFile, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Term]]:
        tensors, metadata = _load(file)
        shapes = {key: value.shape for key, value in tensors.items()}
        portions = self._portions(file, read_deltas(shapes, Strengths(file.config, metadata, shapes)), tensors)
        for delta, own in portions.items():
            term = _term(delta, tensors, device, dtype)
            yield from ((portion.parameter, term.cut(_rows(portion))) for portion in own)

    def _portions(
        self, file: WeightsFile, deltas: list[Delta], tensors: dict[str, Tensor]
    ) -> dict[Delta, list[Portion]]:
        """Returns where each delta goes, and leaves out the harmless surplus."""
        denoiser = self._names.denoiser_for(file.expert, deltas)
        if denoiser not in self._names.denoisers:
            raise ValueError(f"{file.path.name} is for an expert that the engine has not loaded (see --boundary-ratio)")
        portions = {delta: own for delta in deltas if (own := self._names.portions(delta, denoiser))}
        surplus = [delta for delta in deltas if delta not in portions]
        for delta in surplus:
            if not portions or not self._names.is_harmless(delta, denoiser, lambda key: not tensors[key].float().any()):
                raise no_place(delta)
        for delta, own in portions.items():
            if any(runs_in_earlier_stage(self._pipeline, self._config, portion.parameter) for portion in own):
                raise ValueError(
                    f"the tensor {delta.key} is for a layer that reads the prompt, which runs in another stage; serve "
                    "the model as one stage, or adapt only its layers that draw"
                )
        if surplus:
            layers = ", ".join(sorted({_BLOCK_NUMBER.sub("N", delta.layer) for delta in surplus}))
            log.warning(
                "%s also has layers that this model lacks. They are left out, as it needs none of them: %s.",
                file.path,
                layers,
            )
        experts = {portion.parameter.partition(".")[0] for own in portions.values() for portion in own} & {*DENOISERS}
        if self._names.has_experts and len(experts) == 1:
            log.info("%s goes to the expert for %s noise.", file.path, "low" if "transformer_2" in experts else "high")
        return portions


def _load(file: WeightsFile) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        if not file.is_pickle:
            metadata = read_header(file.path).metadata
            # A mapped file that someone cuts short ends the process with SIGBUS.
            return load_file(file.path, backend="pread"), metadata
        tensors = torch.load(file.path, map_location="cpu", weights_only=True)
    except SafetensorError as error:
        raise ValueError(f"{file.path.name} cannot be read ({error})") from None
    except (pickle.UnpicklingError, EOFError, RuntimeError):
        raise ValueError(
            f"{file.path.name} is not a file of plain PyTorch tensors (is it a Git LFS pointer?)"
        ) from None
    for key, value in tensors.items() if isinstance(tensors, dict) else [("its content", None)]:
        if not (isinstance(key, str) and isinstance(value, Tensor) and value.layout is torch.strided and value.is_cpu):
            raise ValueError(f"{file.path.name} must hold dense tensors by name, and {key!r} is not one")
    return tensors, {}


def _term(delta: Delta, tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> Term:
    """Returns the term for a whole layer, and takes the factors out of `tensors`, so that none is held twice."""
    factors = [_matrix(factor, tensors, device, dtype) for factor in delta.factors]
    product: Product = factors[0]
    if delta.method == "LoHa":
        product = Hadamard(*factors)
    elif delta.method == "LoKr":
        product = Kronecker(factors[0], factors[1], Window.of(delta.size, device))
    strength = delta.strength * (_finite(delta.alpha, tensors[delta.alpha].double()).item() if delta.alpha else 1)
    if not delta.magnitudes:
        return Term(delta.key, product, strength)
    # In 16 bits, their rounding could be larger than all that training has changed.
    values = _take(delta.magnitudes, tensors, device, torch.float32).flatten()
    magnitudes = Magnitudes(values, delta.magnitudes_per_input, delta.size, strength)
    return Term(delta.key, product, 1.0, Dora(magnitudes, Window.of(delta.size, device)))


def _matrix(factor: Factor, tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> Matrix:
    up = _take(factor.up, tensors, device, dtype)
    if factor.down is None:
        return Matrix(up)
    down = _take(factor.down, tensors, device, torch.float32 if factor.core else dtype)
    if factor.core:
        core = _take(factor.core, tensors, device, torch.float32).unflatten(1, (len(down), -1))
        down = torch.einsum("ijk,jc->ick", core, down).flatten(1).to(dtype)
    return Matrix(up.T if factor.is_up_transposed else up, down)


def _take(key: str, tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Removes a tensor from `tensors`, and returns it as a matrix."""
    tensor = tensors.pop(key)
    if not tensor.is_floating_point():
        raise ValueError(f"the tensor {key} is of type {tensor.dtype}, and quantised adapters are not supported")
    return _finite(key, tensor.detach().reshape(size_of(tensor.shape)).to(device).to(dtype))


def _finite(key: str, tensor: Tensor) -> Tensor:
    # This takes one pass and no temporary: a sum is not finite if any of its terms is not.
    if not tensor.sum(dtype=torch.float32).isfinite():
        raise ValueError(f"the tensor {key} has values that are not finite")
    return tensor


def _rows(portion: Portion) -> Rows:
    if not portion.halves_swapped:
        return portion.rows
    rows = torch.arange(portion.rows.start, portion.rows.stop, device="cpu")
    return rows.roll(len(rows) // 2)


def _has_effect(term: Term) -> bool:
    """Returns whether the term may change the weights. A DoRA's magnitudes alone can."""
    return bool(term.dora or (term.strength and all(tensor.any() for tensor in term.product.tensors)))
