"""Reads an adapter's files into terms for the model's parameters.

Any fault raises ValueError, so that no adapter is applied in part.
"""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from vllm.lora.utils import get_adapter_absolute_path

from omni_sm_serve.adapters.deltas import Delta, read_deltas, size_of
from omni_sm_serve.adapters.files import Expert, WeightsFile, cache_id, read_header, weights_files
from omni_sm_serve.adapters.names import Portion, no_place
from omni_sm_serve.adapters.strength import file_strengths
from omni_sm_serve.logs import log
from omni_sm_serve.plugins.lora.checkpoint_map import CheckpointMap
from omni_sm_serve.plugins.lora.language_model import runs_in_earlier_stage


@dataclass(frozen=True)
class Term:
    """Adds strength * up @ down to a parameter, or strength * up where there is no `down`. Both are matrices."""

    # Messages use this, the tensor's name in the file.
    key: str
    up: Tensor
    down: Tensor | None
    strength: float

    def cut(self, rows: slice, columns: slice = slice(None)) -> Self:
        if self.down is None:
            return replace(self, up=self.up[rows, columns])
        return replace(self, up=self.up[rows], down=self.down[:, columns])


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
        deltas = read_deltas(
            {key: value.shape for key, value in tensors.items()}, file_strengths(file.config, metadata)
        )
        denoiser = self._names.denoiser_for(file.expert, deltas)
        if denoiser not in self._names.denoisers:
            raise ValueError(f"{file.path.name} is for an expert that the engine has not loaded (see --boundary-ratio)")
        portions = {delta: self._names.portions(delta, denoiser) for delta in deltas}
        for delta in deltas:
            if not portions[delta]:
                raise no_place(delta)
            if any(runs_in_earlier_stage(self._pipeline, self._config, own.parameter) for own in portions[delta]):
                raise ValueError(
                    f"the tensor {delta.key} is for a layer that reads the prompt, which runs in another stage; serve "
                    "the model as one stage, or adapt only its layers that draw"
                )
        self._log_expert(file, {portion.parameter.partition(".")[0] for own in portions.values() for portion in own})
        alphas = {delta.alpha for delta in deltas}
        for key, tensor in tensors.items():
            tensors[key] = tensor.double() if key in alphas else _as_matrix(key, tensor, device, dtype)
        _check_finite(tensors)
        for delta in deltas:
            yield from ((portion.parameter, _term(delta, portion, tensors)) for portion in portions[delta])

    def _log_expert(self, file: WeightsFile, components: set[str]) -> None:
        experts = components & {"transformer", "transformer_2"}
        if not self._names.has_experts or len(experts) != 1:
            return
        noise = "low" if "transformer_2" in experts else "high"
        if file.expert:
            log.info("%s goes to the expert for %s noise.", file.path, noise)
        else:
            log.info(
                "The name of %s names no expert. It goes to the one for %s noise; high_noise or low_noise in its name "
                "would choose.",
                file.path,
                noise,
            )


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


def _as_matrix(key: str, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point():
        raise ValueError(f"the tensor {key} is of type {tensor.dtype}, and quantised adapters are not supported")
    return tensor.detach().reshape(size_of(tensor.shape)).to(device).to(dtype)


def _check_finite(tensors: dict[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        # This takes one pass and no temporary: a sum is not finite if any of its terms is not.
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise ValueError(f"the tensor {key} has values that are not finite")


def _term(delta: Delta, portion: Portion, tensors: dict[str, Tensor]) -> Term:
    up = tensors[delta.key][portion.rows]
    if portion.halves_swapped:
        up = up.roll(len(up) // 2, 0)
    strength = delta.strength * (tensors[delta.alpha].item() if delta.alpha else 1)
    return Term(delta.key, up, tensors[delta.down] if delta.down else None, strength)


def _has_effect(term: Term) -> bool:
    return bool(term.strength and term.up.any() and (term.down is None or term.down.any()))
