"""Computes weights = original + terms, with the Triton kernel where it applies and otherwise with PyTorch."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from omni_sm_serve.adapters.deltas import size_of
from omni_sm_serve.logs import log
from omni_sm_serve.plugins.lora.rounding import DROPPED_BITS, dither
from omni_sm_serve.plugins.lora.terms import Term

_CHUNK_ELEMENTS = 2**22  # bounds the float32 temporaries, on a GPU that is nearly full


def factor_dtype(weights: torch.dtype) -> torch.dtype:
    """Returns the type for an adapter's factors. It is never float16, in which a small factor underflows to zero."""
    return torch.bfloat16 if weights in DROPPED_BITS else torch.float32


class Adder:
    """Adds an adapter's terms to the original weights, by the fastest method that the device allows."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._kernel = _compiled_kernel(device, dtype) if device.type == "cuda" and dtype in DROPPED_BITS else None
        self._dtype = dtype

    def add(
        self, weights: Tensor, original: Tensor, terms: list[Term], seed: int, distilled: Sequence[Term] = ()
    ) -> None:
        """Sets `weights` to `original` plus the terms. Each `up` must be column-major, and each `down` row-major.

        `distilled` has the terms that are already in `original`.
        """
        if original.device != weights.device:
            original = weights.copy_(original, non_blocking=True)
        if self._kernel and self._suits_kernel(weights, terms):
            self._kernel(weights, original, *_concatenate(terms, weights.device), seed)
        else:
            add_with_torch(weights, original, terms, seed, distilled)

    def _suits_kernel(self, weights: Tensor, terms: list[Term]) -> bool:
        """Returns whether the compiled kernel fits these tensors.

        Triton would recompile for other types and alignments.
        """
        is_plain = weights.is_cuda and weights.dtype is self._dtype and weights.dim() == 2 and weights.is_contiguous()
        return is_plain and not any(n % 16 for n in weights.shape) and all(term.low_rank for term in terms)


def _concatenate(terms: list[Term], device: torch.device) -> tuple[Tensor, Tensor, float]:
    """Merges low-rank terms into one along the rank, and returns up's transpose, down and the strength."""
    pairs = [term.low_rank for term in terms if term.low_rank]
    ups, downs = [up.T.to(device) for up, _ in pairs], [down.to(device) for _, down in pairs]
    if len(terms) == 1:
        return ups[0], downs[0], terms[0].strength
    return torch.cat([up * term.strength for up, term in zip(ups, terms, strict=True)]), torch.cat(downs), 1.0


def add_with_torch(
    weights: Tensor, original: Tensor, terms: list[Term], seed: int, distilled: Sequence[Term] = ()
) -> None:
    has_dora = any(term.dora for term in terms)
    for chunk, exact in chunks(original, weights.device):
        base = base_of(exact, distilled, chunk) if has_dora else None
        for term in terms:
            factor, offset = term.cut(chunk).linear_form(exact.device)
            exact.add_(offset if factor is None else offset + factor * base, alpha=term.strength)
        if dropped := DROPPED_BITS.get(weights.dtype):
            dither(exact, dropped, chunk.start * exact.shape[1], seed)
        weights[chunk] = exact.view(weights[chunk].shape)


def chunks(weights: Tensor, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Yields a few rows at a time, each with a copy of them as a float32 matrix."""
    rows, columns = size_of(weights.shape)
    step = max(1, _CHUNK_ELEMENTS // columns)
    for chunk in (slice(start, start + step) for start in range(0, rows, step)):
        yield chunk, weights[chunk].to(device, torch.float32, copy=True).reshape(-1, columns)


def base_of(original: Tensor, distilled: Sequence[Term], chunk: slice) -> Tensor:
    """Returns these rows as the checkpoint has them, up to rounding, by taking the distilled adapter out of a copy."""
    base, gain = original.clone(), None
    for term in distilled:
        factor, offset = term.cut(chunk).linear_form(base.device)
        base.sub_(offset, alpha=term.strength)
        if factor is not None:
            gain = term.strength * factor + (1 if gain is None else gain)
    return base if gain is None else torch.where(gain == 0, 0, base / gain)


def _compiled_kernel(device: torch.device, dtype: torch.dtype) -> Callable[..., None] | None:
    """Compiles the Triton kernel now, so that no request waits for it. Returns None if Triton cannot be used."""
    try:
        from omni_sm_serve.plugins.lora.kernel import add_with_triton

        weights = torch.zeros(16, 16, dtype=dtype, device=device)
        factor = weights.to(factor_dtype(dtype))
        add_with_triton(weights, weights, factor, factor, 1.0, 0)
    except Exception as error:  # Triton needs a C compiler, and a GPU that it knows
        log.warning("Changing the adapter will be slower, because Triton cannot be used: %.300r", error)
        return None
    return add_with_triton
