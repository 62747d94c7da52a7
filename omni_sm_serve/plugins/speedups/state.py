"""Finds out whether a module's result depends on more than its inputs and weights.

A CUDA graph would freeze such state, as a cache of the prompt's keys or a count of steps, and a comparison within one
render would not show it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class StateError(Exception):
    """Says what state a module has, as a clause that can follow "because"."""


class StateCheck:
    def __init__(self, module: Any) -> None:
        """Takes every tensor that the module holds now, before its first render, for a constant."""
        self._module = module
        attributes = [value for layer in module.modules() for value in vars(layer).values()]
        self._constants = [value for value in tree_leaves(attributes) if isinstance(value, Tensor)]

    def run(self, call: Callable[[], object], inputs: list[Tensor]) -> None:
        """Makes the call, and raises StateError before it reads or changes any other tensor."""
        numbers = list(self._numbers())
        try:
            given = [*self._constants, *self._module.parameters(), *inputs]
            with torch.compiler.set_stance("force_eager"), _Watch(set(map(_address, given))):
                call()
        finally:
            changed = [(held, name, value) for held, name, value in numbers if held.get(name) != value]
            for held, name, value in changed:
                held[name] = value
        if changed:
            raise StateError(f"its attribute {changed[0][1]} changes from call to call")

    def _numbers(self) -> Iterator[tuple[Any, str, float]]:
        for held in map(vars, self._module.modules()):
            yield from ((held, name, value) for name, value in held.items() if isinstance(value, int | float))


class _Watch(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, given: set[int]) -> None:
        super().__init__()
        self._given = given
        self._made: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is not torch.ops.aten.lift_fresh.default:  # which announces a tensor made from Python's numbers
            if _addresses_in((args, kwargs)) - self._given - self._made:
                raise StateError("it reads a tensor that an earlier call has left")
            values = kwargs | dict(zip((it.name for it in operator._schema.arguments), args, strict=False))
            written = [
                values.get(it.name) for it in operator._schema.arguments if it.alias_info and it.alias_info.is_write
            ]
            if not _addresses_in(written) <= self._made:
                raise StateError("it changes its inputs or its own tensors")
        result = operator(*args, **kwargs)
        self._made |= _addresses_in(result) - self._given
        return result


def _addresses_in(values: Any) -> set[int]:
    return {_address(value) for value in tree_leaves(values) if isinstance(value, Tensor) and value.numel()}


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
