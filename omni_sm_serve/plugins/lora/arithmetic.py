"""weights = original + terms, rounded to 16 bits without losing a small change.

bfloat16 has steps of up to 0.8%, so rounding to nearest drops most of a weak adapter. Here a weight rounds up with the
probability of its remainder, which keeps the change on average. The noise are a hash of the weight's position, so the
result is the same every time, and on every worker.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from omni_sm_serve.adapters.deltas import size_of
from omni_sm_serve.logs import log
from omni_sm_serve.plugins.lora.reader import Term

# How many of float32's bits each type lacks.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
# Odd 32-bit multipliers that mix well, as signed numbers.
MIX = (-1640531535, -2048144777)
_CHUNK_ELEMENTS = 2**22  # bounds the float32 temporaries, on a GPU that is nearly full


def factor_dtype(weights: torch.dtype) -> torch.dtype:
    """Never float16, in which a small factor is zero."""
    return torch.bfloat16 if weights in DROPPED_BITS else torch.float32


class Adder:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._kernel = _compiled_kernel(device, dtype) if device.type == "cuda" and dtype in DROPPED_BITS else None
        self._dtype = dtype

    def add(self, weights: Tensor, original: Tensor, terms: list[Term], seed: int) -> None:
        """The terms' `up` must be stored column by column, and `down` row by row."""
        if original.device != weights.device:
            original = weights.copy_(original, non_blocking=True)
        if self._kernel and self._suits_kernel(weights, terms):
            self._kernel(weights, original, *_concatenate(terms, weights.device), seed)
        else:
            add_with_torch(weights, original, terms, seed)

    def _suits_kernel(self, weights: Tensor, terms: list[Term]) -> bool:
        """Triton would compile again for other types and alignments."""
        is_plain = weights.is_cuda and weights.dtype is self._dtype and weights.dim() == 2 and weights.is_contiguous()
        return is_plain and not any(n % 16 for n in weights.shape) and all(term.down is not None for term in terms)


def _concatenate(terms: list[Term], device: torch.device) -> tuple[Tensor, Tensor, float]:
    """A sum of low-rank terms is one whose ranks lie side by side. Returns up's transpose, down and the strength."""
    ups = [term.up.T.to(device) for term in terms]
    downs = [term.down.to(device) for term in terms if term.down is not None]
    if len(terms) == 1:
        return ups[0], downs[0], terms[0].strength
    return torch.cat([up * term.strength for up, term in zip(ups, terms, strict=True)]), torch.cat(downs), 1.0


def add_with_torch(weights: Tensor, original: Tensor, terms: list[Term], seed: int) -> None:
    rows, columns = size_of(weights.shape)
    step = max(1, _CHUNK_ELEMENTS // columns)
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        exact = original[chunk].to(torch.float32, copy=True).reshape(-1, columns)
        for term in terms:
            up = term.up[chunk].to(exact)
            exact.add_(up if term.down is None else up @ term.down.to(exact), alpha=term.strength)
        if dropped := DROPPED_BITS.get(weights.dtype):
            _dither(exact, dropped, start * columns, seed)
        weights[chunk] = exact.view(weights[chunk].shape)


def _dither(exact: Tensor, dropped: int, first: int, seed: int) -> None:
    noise = torch.arange(first, first + exact.numel(), dtype=torch.int32, device=exact.device).view(exact.shape)
    noise.add_(seed).mul_(MIX[0])
    noise.bitwise_xor_(noise >> 15).mul_(MIX[1]).bitwise_right_shift_(16).bitwise_and_((1 << dropped) - 1)
    exact.view(torch.int32).add_(noise).bitwise_and_(-1 << dropped)


def _compiled_kernel(device: torch.device, dtype: torch.dtype) -> Callable[..., None] | None:
    """Compiled now, so that no request waits for it."""
    try:
        from omni_sm_serve.plugins.lora.kernel import add_with_triton

        weights = torch.zeros(16, 16, dtype=dtype, device=device)
        factor = weights.to(factor_dtype(dtype))
        add_with_triton(weights, weights, factor, factor, 1.0, 0)
    except Exception as error:  # Triton needs a C compiler, and a GPU that it knows
        log.warning("Changing the adapter will be slower, because Triton cannot be used: %.300r", error)
        return None
    return add_with_triton
