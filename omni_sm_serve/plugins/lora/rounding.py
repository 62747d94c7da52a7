"""Rounds float32 weights to 16 bits stochastically, so that a small change is not lost.

bfloat16 has steps of up to 0.8%, so rounding to nearest drops most of a weak adapter. Here a weight rounds up with the
probability of its remainder, which keeps the change on average. The noise is a hash of the weight's position, so the
result is the same every time, and on every worker.
"""

import torch
from torch import Tensor

# Each type has this many fewer mantissa bits than float32.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
# The hash uses these odd 32-bit multipliers, written as signed numbers.
MIX = (-1640531535, -2048144777)


def dither(exact: Tensor, dropped: int, first: int, seed: int) -> None:
    """Rounds `exact` in place, by adding noise to its `dropped` lowest bits and then clearing them.

    `first` is the position of its first element in the whole matrix.
    """
    noise = torch.arange(first, first + exact.numel(), dtype=torch.int32, device=exact.device).view(exact.shape)
    noise.add_(seed).mul_(MIX[0])
    noise.bitwise_xor_(noise >> 15).mul_(MIX[1]).bitwise_right_shift_(16).bitwise_and_((1 << dropped) - 1)
    exact.view(torch.int32).add_(noise).bitwise_and_(-1 << dropped)
