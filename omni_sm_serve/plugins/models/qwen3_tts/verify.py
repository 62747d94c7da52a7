"""Compares what our faster code computes at start-up with what the model's own code does."""

from torch import Tensor

# As a share of the signal. Rounding in bfloat16 stays below it.
_MOST_ERROR = 0.05


def check_close(made: Tensor, expected: Tensor) -> None:
    """Raises unless the two differ by no more than rounding would explain."""
    if not (error := float((made.float() - expected.float()).norm() / expected.float().norm())) <= _MOST_ERROR:
        raise ValueError(f"its result differs from the model's by {error:.1%}")
