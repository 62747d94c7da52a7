"""Finds the rows of this worker's weights that a term changes.

Under tensor parallelism, a worker holds only a part of most layers.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from omni_sm_serve.adapters.deltas import size_of
from omni_sm_serve.plugins.lora.checkpoint_map import CheckpointMap, Feed, meta_tensor, whole_of, window
from omni_sm_serve.plugins.lora.terms import ALL, Matrix, Term


@dataclass(frozen=True)
class WeightSlice:
    """Identifies a range of rows in one of this worker's parameters."""

    name: str
    start: int
    stop: int
    parameter: nn.Parameter = field(compare=False)

    @property
    def weights(self) -> Tensor:
        """Returns a view of the rows. It is looked up each time, as some pipelines move a component between devices."""
        weights: Tensor = self.parameter.data
        return weights[self.start : self.stop]

    @property
    def seed(self) -> int:
        """Returns the seed of the noise with which these rows are rounded."""
        return zlib.crc32(f"{self.name}{self.start}".encode()) >> 2


# The terms for each slice.
Placed = dict[WeightSlice, list[Term]]


@dataclass(frozen=True)
class Cut:
    """Records which rows and columns of a checkpoint's tensor a slice holds."""

    place: WeightSlice
    rows: slice
    columns: slice


class _CopyRecorder(TorchFunctionMode):  # type: ignore[misc]
    """Records each copy that a weight loader would make, without making it."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.copy_:
            return function(*args, **(kwargs or {}))
        self.seen.append((args[0], args[1]))
        return args[0]


class SliceFinder:
    """Traces each parameter's own weight loader, to find the slices that hold a checkpoint's tensor."""

    def __init__(self, model: CheckpointMap) -> None:
        self._model = model
        self._cuts: dict[str, list[Cut]] = {}
        # Tied weights have several names, and must be one slice.
        self._first_names = {id(parameter): name for name, parameter in reversed(model.parameters.items())}

    def cuts(self, name: str) -> list[Cut]:
        """Returns the slices that hold the tensor.

        The list is empty if loading does more than slice it, as quantising does.
        """
        if name not in self._cuts:
            found = [self._trace(name, feed) for feed in self._model.feeds[name]]
            self._cuts[name] = [cut for cuts in found for cut in cuts] if all(found) else []
        return self._cuts[name]

    def place(self, named: Iterable[tuple[str, Term]]) -> Iterator[tuple[WeightSlice, Term]]:
        """Yields this worker's parts of the terms, each with the slice that it changes."""
        for name, term in named:
            if not (cuts := self.cuts(name)):
                raise ValueError(f"the engine reshapes or quantises the weights that the tensor {term.key} is for")
            yield from ((cut.place, _in_kernel_layout(term.cut(cut.rows, cut.columns))) for cut in cuts)

    def _trace(self, name: str, feed: Feed) -> list[Cut]:
        parameter, whole = self._model.parameters[feed.parameter], meta_tensor(self._model.shapes[name])
        if not parameter.dim() or not parameter.is_floating_point() or parameter.element_size() < 2:
            return []
        given = whole if feed.rows == ALL else whole[feed.rows]
        loader = getattr(parameter, "weight_loader", None)
        if loader is None:
            if given.shape != parameter.shape:
                return []
            return [Cut(self._slice(parameter, slice(0, len(parameter))), feed.rows, ALL)]
        with _CopyRecorder() as copies:
            loader(parameter, given, *([] if feed.shard is None else [feed.shard]))
        cuts = []
        for target, source in copies.seen:
            into = window(target, parameter.data)
            out_of = window(source, whole) if whole_of(source) is whole else None
            if into is None or out_of is None or size_of(target.shape)[1] != size_of(parameter.shape)[1]:
                return []
            cuts.append(Cut(self._slice(parameter, into[0]), *out_of))
        return cuts

    def _slice(self, parameter: nn.Parameter, rows: slice) -> WeightSlice:
        return WeightSlice(self._first_names[id(parameter)], rows.start, rows.stop, parameter)


def _in_kernel_layout(term: Term) -> Term:
    """Returns the term with `up` column-major and `down` row-major, as the kernel reads them."""
    if term.low_rank is None:
        return term
    up, down = term.low_rank
    return replace(term, product=Matrix(up.T.contiguous().T, down.contiguous()))
