"""Combines several adapters into one. The engine carries one id and one path, so a stack's path lists its members."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from omni_sm_serve.adapters.files import id_of
from omni_sm_serve.adapters.inspection import Adapter


class Member(NamedTuple):
    path: str
    id: int
    scale: float


def stack_of(scaled: Sequence[tuple[Adapter, float]]) -> Adapter:
    """Returns the adapters as one stack. The same members in any order get one id, and so share a batch."""
    path = json.dumps(sorted(Member(adapter.path, adapter.id, scale) for adapter, scale in scaled))
    members = tuple(adapter for adapter, _ in scaled)
    name = "+".join(adapter.name for adapter in members)
    return Adapter(name, path, id_of(path), rank=sum(adapter.rank for adapter in members), members=members)


def members_in(path: str, adapter_id: int) -> list[Member]:
    """Returns the members that a path stands for: those of a stack, or the one adapter."""
    if path.startswith("[["):
        return [Member(*member) for member in json.loads(path)]
    return [Member(path, adapter_id, 1.0)]
