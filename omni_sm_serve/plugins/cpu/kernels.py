"""Registers the operators that vLLM looks up in `torch.ops._C` on a CPU, even with custom ops switched off."""

import torch
from torch import Tensor


def silu_and_mul(result: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, dim=-1)
    result.copy_(torch.nn.functional.silu(gate) * up)


def greedy_argmax(logits: Tensor) -> Tensor:
    return logits.argmax(dim=-1)


def fused_gumbel_argmax(logits: Tensor, seeds: Tensor) -> Tensor:
    """Samples one token for each row, with noise from that row's seed."""
    noise = torch.empty_like(logits)
    for row, seed in zip(noise, seeds.tolist(), strict=True):
        row.exponential_(generator=torch.Generator().manual_seed(seed))
    return (logits - noise.log()).argmax(dim=-1)


_library = torch.library.Library("_C", "FRAGMENT")
for _operator, _schema in (
    (silu_and_mul, "(Tensor(a!) result, Tensor x) -> ()"),
    (greedy_argmax, "(Tensor logits) -> Tensor"),
    (fused_gumbel_argmax, "(Tensor logits, Tensor seeds) -> Tensor"),
):
    _library.define(_operator.__name__ + _schema)
    _library.impl(_operator.__name__, _operator, "CPU")
