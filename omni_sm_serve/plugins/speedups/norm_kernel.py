"""Implements `video_decoder.norm_silu_with_torch` as a Triton kernel, which reads and writes each value once."""

import triton
import triton.language as tl
from torch import Tensor

_VALUES_IN_BLOCK = 4096


def norm_silu_with_triton(rows: Tensor, gamma: Tensor, epsilon: float, out: Tensor) -> None:
    count, channels = rows.shape
    columns = triton.next_power_of_2(channels)
    at_once = max(1, _VALUES_IN_BLOCK // columns)
    _norm_silu[(triton.cdiv(count, at_once),)](rows, gamma, out, count, epsilon, channels, columns, at_once)


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _norm_silu(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    rows, gamma, out, count, epsilon, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    position, inside = row * CHANNELS + column, (row < count) & (column < CHANNELS)
    values = tl.load(rows + position, inside, 0.0).to(tl.float32)
    length = tl.maximum(tl.sqrt(tl.sum(values * values, 1)), epsilon)[:, None]
    values *= CHANNELS**0.5 / length * tl.load(gamma + column, column < CHANNELS, 0.0).to(tl.float32)
    tl.store(out + position, (values * tl.sigmoid(values)).to(out.dtype.element_ty), inside)
