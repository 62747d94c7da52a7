"""Rounds float32 weights to 16 bits stochastically, so that a small change is not lost.

bfloat16 has steps of up to 0.8%, so rounding to nearest drops most of a weak adapter. Here a weight rounds up with the
probability of its remainder, which keeps the change on average. The noise is a hash of the weight's position, so the
result is the same every time, and on every worker.
"""

import torch
from torch import Tensor

# How many of float32's bits each type lacks.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
# Odd 32-bit multipliers that mix well, as signed numbers.
MIX = (-1640531535, -2048144777)


def dither(exact: Tensor, dropped: int, first: int, seed: int) -> None:
    noise = torch.arange(first, first + exact.numel(), dtype=torch.int32, device=exact.device).view(exact.shape)
    noise.add_(seed).mul_(MIX[0])
    noise.bitwise_xor_(noise >> 15).mul_(MIX[1]).bitwise_right_shift_(16).bitwise_and_((1 << dropped) - 1)
    exact.view(torch.int32).add_(noise).bitwise_and_(-1 << dropped)
