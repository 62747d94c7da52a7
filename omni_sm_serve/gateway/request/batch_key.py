"""Which requests the engine can run as one batch."""

import re
from collections.abc import Hashable
from typing import Any

from omni_sm_serve.protocol.kinds import Kind, kind_of
from omni_sm_serve.protocol.values import Fields

# Besides prompts and media: what may differ within a batch, or concerns only how the reply is written.
_PER_REQUEST = frozenset(
    {"input", "messages", "seed", "user", "model", "lora", "request_id", "response_format", "output_format"}
)
_NUMBER = re.compile(r"-?\d{1,20}(\.\d{0,20})?", re.ASCII)


def settings_key(fields: Fields) -> Hashable:
    """Equal for requests that differ only in prompts, seed and media. The engine has the last word on a batch."""
    return frozenset(
        (name, _hashable(value))
        for name, value in fields.items()
        if value is not None and name not in _PER_REQUEST and kind_of(name) not in (Kind.PROMPT, Kind.MEDIA, Kind.PATH)
    )


def _hashable(value: Any) -> Hashable:
    if isinstance(value, str):  # a form writes 8 as "8"
        return float(value) if _NUMBER.fullmatch(value) else value
    if isinstance(value, dict):
        return settings_key(value)
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return value if isinstance(value, (int, float)) else None  # a file, by whatever name
