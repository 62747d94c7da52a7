"""Validates numbers from a caller that go into a model as they are."""

from typing import Any

import numpy as np

_LOUDEST = 1e4  # far beyond any real value, and short of overflowing


def check_values(values: Any, name: str) -> None:
    array = np.asarray(values, dtype=float)
    if array.ndim != 1 or not (np.abs(array) <= _LOUDEST).all():
        raise ValueError(f"{name} must hold one row of finite numbers, of at most {_LOUDEST:g}.")
