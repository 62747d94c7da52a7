"""Defines what an adapter adds to a parameter. A term stays in factors, and is multiplied out a few rows at a time."""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch
from torch import Tensor

ALL = slice(None)
# A range of rows, or their numbers.
Rows: TypeAlias = slice | Tensor


@dataclass(frozen=True)
class Window:
    """Says which rows and columns of a whole layer a part of it covers."""

    rows: Tensor
    columns: slice

    @classmethod
    def of(cls, size: tuple[int, int], device: torch.device) -> Self:
        return cls(torch.arange(size[0], device=device), slice(0, size[1]))

    def cut(self, rows: Rows, columns: slice) -> Self:
        kept = range(self.columns.start, self.columns.stop)[columns]
        return replace(self, rows=self.rows[rows], columns=slice(kept.start, kept.stop))


@dataclass(frozen=True)
class Matrix:
    """Stands for up @ down, or for `up` where there is no `down`."""

    up: Tensor
    down: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.up] if self.down is None else [self.up, self.down]

    def cut(self, rows: Rows, columns: slice = ALL) -> Self:
        if self.down is None:
            return replace(self, up=self.up[rows, columns])
        return replace(self, up=self.up[rows], down=self.down[:, columns])

    def dense(self, device: torch.device) -> Tensor:
        up = self.up.to(device, torch.float32)
        return up if self.down is None else up @ self.down.to(up)


@dataclass(frozen=True)
class Hadamard:
    """Stands for a LoHa's product of two matrices, element by element."""

    first: Matrix
    second: Matrix

    @property
    def tensors(self) -> list[Tensor]:
        return self.first.tensors + self.second.tensors

    def cut(self, rows: Rows, columns: slice = ALL) -> Self:
        return replace(self, first=self.first.cut(rows, columns), second=self.second.cut(rows, columns))

    def dense(self, device: torch.device) -> Tensor:
        return self.first.dense(device) * self.second.dense(device)


@dataclass(frozen=True)
class Kronecker:
    """Stands for a part of a LoKr's Kronecker product. A cut may fall inside a block, so the factors stay whole."""

    outer: Matrix
    inner: Matrix
    window: Window

    @property
    def tensors(self) -> list[Tensor]:
        return self.outer.tensors + self.inner.tensors

    def cut(self, rows: Rows, columns: slice = ALL) -> Self:
        return replace(self, window=self.window.cut(rows, columns))

    def dense(self, device: torch.device) -> Tensor:
        rows, block = self.window.rows, len(self.inner.up)
        outer, inner = self.outer.cut(rows // block).dense(device), self.inner.cut(rows % block).dense(device)
        return (outer[:, :, None] * inner[:, None, :]).flatten(1)[:, self.window.columns]


Product = Matrix | Hadamard | Kronecker


@dataclass(frozen=True, eq=False)
class Magnitudes:
    """Holds the lengths that a DoRA gives each output, or each input, of one whole layer."""

    values: Tensor
    per_input: bool
    size: tuple[int, int]
    # The product has this strength in the weights that are scaled. A request's scale applies only afterwards.
    strength: float


@dataclass(frozen=True)
class Dora:
    """Says which part of a DoRA's layer a term covers."""

    magnitudes: Magnitudes
    window: Window
    # For each row or column of the whole layer, its magnitude over its length. `dora.with_gains` measures them.
    gains: Tensor | None = None


@dataclass(frozen=True)
class Term:
    """Adds strength * product to a parameter. For a DoRA, it adds strength * (the rescaled weights - the base)."""

    # Messages use this, the tensor's name in the file.
    key: str
    product: Product
    strength: float
    dora: Dora | None = None

    @property
    def low_rank(self) -> tuple[Tensor, Tensor] | None:
        """Returns up and down if it is a plain LoRA, which is all that the kernel and the engine's layers take."""
        if self.dora or not isinstance(self.product, Matrix) or self.product.down is None:
            return None
        return self.product.up, self.product.down

    def scaled(self, scale: float) -> Self:
        return replace(self, strength=self.strength * scale)

    def cut(self, rows: Rows, columns: slice = ALL) -> Self:
        dora = self.dora and replace(self.dora, window=self.dora.window.cut(rows, columns))
        return replace(self, product=self.product.cut(rows, columns), dora=dora)

    def linear_form(self, device: torch.device) -> tuple[Tensor | None, Tensor]:
        """Returns a and b such that, at strength 1, it adds a * base + b. Only a DoRA has an a."""
        product = self.product.dense(device)
        if self.dora is None:
            return None, product
        whole, window, gains = self.dora.magnitudes, self.dora.window, self.dora.gains
        assert gains is not None
        gains = gains.to(device)
        gains = gains[window.columns] if whole.per_input else gains[window.rows.to(device), None]
        return gains - 1, product * (gains * whole.strength)
