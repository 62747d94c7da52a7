"""Registers the operator that vLLM looks up in `torch.ops._C` on a CPU, even with custom ops switched off."""

import torch
from torch import Tensor


def silu_and_mul(result: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, dim=-1)
    result.copy_(torch.nn.functional.silu(gate) * up)


_library = torch.library.Library("_C", "FRAGMENT")
_library.define("silu_and_mul(Tensor(a!) result, Tensor x) -> ()")
_library.impl("silu_and_mul", silu_and_mul, "CPU")
