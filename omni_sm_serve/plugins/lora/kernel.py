"""Implements `arithmetic.add_with_torch` as a Triton kernel, which makes one pass over the weights, not a dozen."""

import triton
import triton.language as tl
from torch import Tensor

from omni_sm_serve.plugins.lora.rounding import DROPPED_BITS, MIX

_ROWS, _COLUMNS, _RANKS = 64, 128, 32


def add_with_triton(weights: Tensor, original: Tensor, up: Tensor, down: Tensor, strength: float, seed: int) -> None:
    """Sets `weights` to original + strength * up.T @ down.

    All are contiguous matrices. `up` is transposed, so that both factors have a row for each rank.
    """
    rows, columns = weights.shape
    grid = (-(-columns // _COLUMNS), -(-rows // _ROWS))
    constants = (DROPPED_BITS[weights.dtype], *MIX, _ROWS, _COLUMNS, _RANKS)
    _add[grid](weights, original, up, down, float(strength), seed, rows, columns, len(down), *constants)


@triton.jit(do_not_specialize=["seed", "rank"])  # type: ignore[untyped-decorator]
def _add(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    weights,
    original,
    up,
    down,
    strength,
    seed,
    rows,
    columns,
    rank,
    DROPPED: tl.constexpr,
    MIX_0: tl.constexpr,
    MIX_1: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
):
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    change = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rank, RANKS):
        ranks = first + tl.arange(0, RANKS)
        left = tl.load(up + ranks[None, :] * rows + row, (ranks[None, :] < rank) & (row < rows), 0.0)
        right = tl.load(down + ranks[:, None] * columns + column, (ranks[:, None] < rank) & (column < columns), 0.0)
        change = tl.dot(left, right, change)
    position, inside = row * columns + column, (row < rows) & (column < columns)
    exact = tl.load(original + position, inside).to(tl.float32) + strength * change
    noise = (position + seed) * MIX_0
    noise = (((noise ^ (noise >> 15)) * MIX_1) >> 16) & ((1 << DROPPED) - 1)
    bits = (exact.to(tl.int32, bitcast=True) + noise) & (-1 << DROPPED)
    tl.store(weights + position, bits.to(tl.float32, bitcast=True).to(weights.dtype.element_ty), inside)
