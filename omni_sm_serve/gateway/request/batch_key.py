"""Finds out which requests the engine can run as one batch."""

import re
from collections.abc import Hashable
from typing import Any

from omni_sm_serve.protocol.fields import Kind, kind_of, rules_of
from omni_sm_serve.protocol.values import Fields

_NUMBER = re.compile(r"-?\d{1,20}(\.\d{0,20})?", re.ASCII)


def settings_key(fields: Fields) -> Hashable:
    """Returns a key that is equal for requests that differ only in prompts, seed and media.

    It only orders the queue. The engine decides what it runs together.
    """
    return frozenset(
        (name, _hashable(value))
        for name, value in fields.items()
        if value is not None
        and not rules_of(name).varies_in_batch
        and kind_of(name) not in (Kind.PROMPT, Kind.MEDIA, Kind.PATH)
    )


def _hashable(value: Any) -> Hashable:
    if isinstance(value, str):  # a form writes 8 as "8"
        return float(value) if _NUMBER.fullmatch(value) else value
    if isinstance(value, dict):
        return settings_key(value)
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return value if isinstance(value, (int, float)) else None  # files never split a batch
