"""Measures how much a DoRA scales each output or input of its layers, which depends on the checkpoint's weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from omni_sm_serve.plugins.lora.arithmetic import base_of, chunks
from omni_sm_serve.plugins.lora.terms import Magnitudes, Term, Window
from omni_sm_serve.plugins.lora.weight_slices import Placed, WeightSlice

_SHORTEST = 1e-12  # weights that are all zero stay so


class _Part(NamedTuple):
    """Describes one slice of a DoRA's layer."""

    term: Term
    window: Window
    original: Tensor
    distilled: list[Term]


def with_gains(
    terms: Placed, originals: Mapping[WeightSlice, Tensor], distilled: Placed, device: torch.device
) -> Placed:
    """Returns the terms with each DoRA's gains. `distilled` has the terms that are already in the originals.

    Under tensor parallelism the workers add up their parts, so all must call this together. Nothing is kept for the
    next call, as one worker could then wait for another that needs no measurement.
    """
    layers: dict[Magnitudes, list[_Part]] = {}
    for place, own in terms.items():
        for term in own:
            if term.dora:
                part = _Part(term, term.dora.window, originals[place], distilled.get(place, []))
                layers.setdefault(term.dora.magnitudes, []).append(part)
    gains = {magnitudes: _gains(magnitudes, parts, device) for magnitudes, parts in layers.items()}

    def measured(term: Term) -> Term:
        return replace(term, dora=replace(term.dora, gains=gains[term.dora.magnitudes])) if term.dora else term

    return {place: [measured(term) for term in own] for place, own in terms.items()}


def _gains(magnitudes: Magnitudes, parts: list[_Part], device: torch.device) -> Tensor:
    copies = _copies(magnitudes.size, parts, device)
    squares = torch.zeros(magnitudes.size[1 if magnitudes.per_input else 0], dtype=torch.float32, device=device)
    for term, window, original, distilled in parts:
        for chunk, exact in chunks(original, device):
            rows, product = window.rows[chunk].to(device), term.product.cut(chunk).dense(device)
            own = base_of(exact, distilled, chunk).add(product, alpha=magnitudes.strength).square_()
            own /= copies[rows, None]
            if magnitudes.per_input:
                squares[window.columns] += own.sum(0)
            else:
                squares[rows] += own.sum(1)
    # An input of a convolution has a column for each position in the kernel.
    lengths = _sum_over_workers(squares).view(len(magnitudes.values), -1).sum(1).sqrt().clamp_min(_SHORTEST)
    return (magnitudes.values.to(device) / lengths).repeat_interleave(len(squares) // len(lengths))


def _copies(size: tuple[int, int], parts: list[_Part], device: torch.device) -> Tensor:
    """Returns how often the workers together hold each row: once if it is split among them, and else once each."""
    elements = torch.zeros(size[0], dtype=torch.float32, device=device)
    for part in parts:
        elements[part.window.rows.to(device)] += part.window.columns.stop - part.window.columns.start
    if (_sum_over_workers(elements) < size[1]).any():
        raise ValueError(f"the DoRA of {parts[0].term.key} needs all of its layer, and these workers hold only a part")
    return elements / size[1]


def _sum_over_workers(values: Tensor) -> Tensor:
    if (group := get_tp_group()).world_size > 1:
        torch.distributed.all_reduce(values, group=group.device_group)
    return values
