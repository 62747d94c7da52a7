"""Registers the operators that vLLM looks up in `torch.ops._C` on a CPU, even with custom ops switched off."""

import torch
from torch import Tensor


def silu_and_mul(result: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, dim=-1)
    result.copy_(torch.nn.functional.silu(gate) * up)


def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, blocks: Tensor, slots: Tensor, size: int
) -> None:
    """Writes into `slots` the row of the key-value cache for each scheduled token."""
    request = torch.repeat_interleave(starts.diff().long())
    at = positions[: len(request)]
    slots[: len(request)] = blocks[request, at // size] * size + at % size


_library = torch.library.Library("_C", "FRAGMENT")
for _operator, _schema in (
    (silu_and_mul, "(Tensor(a!) result, Tensor x) -> ()"),
    (compute_slot_mapping_kernel_impl, "(Tensor starts, Tensor at, Tensor blocks, Tensor(a!) slots, int size) -> ()"),
):
    _library.define(_operator.__name__ + _schema)
    _library.impl(_operator.__name__, _operator, "CPU")
