"""Refuses keys that look like they select an adapter, but that nothing reads, unless they agree with the selection."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.protocol.values import each

EXAMPLE = '"lora": "ink", or "lora": {"name": "ink", "scale": 0.7}'

_NAMES = ("adapter", "adapter_name", "lora", "loras", "lora_name", "lora_path")
_SCALES = ("adapter_scale", "lora_scale", "lora_weight")
KEYS = (*_NAMES, *_SCALES)
# These are looked for inside a `lora` object.
INNER_KEYS = ("weight", "strength", "multiplier", "adapter_scale", "lora_weight", "adapter_name", "loras")
_KEY_IN_TEXT = re.compile(rf'"({"|".join(KEYS)})"\s*:')

IgnoredKey = tuple[str, Any]


def find(holder: Mapping[str, Any], keys: Iterable[str] = KEYS) -> list[IgnoredKey]:
    return [(key, holder[key]) for key in keys if holder.get(key) not in (None, "")]


def among(pairs: Iterable[IgnoredKey]) -> list[IgnoredKey]:
    return [(key, value) for key, value in pairs if key in KEYS and value]


def in_json_text(text: str, *, lora_is_on: bool) -> set[str]:
    return {key for key in _KEY_IN_TEXT.findall(text) if _could_mean_lora(key, lora_is_on)}


def check(keys: Iterable[IgnoredKey], names: Sequence[str], scale: float, *, lora_is_on: bool) -> None:
    """Raises if a key contradicts the selected adapter. `names` are its names, and empty for the base model."""
    for key, value in keys:
        if key in _NAMES:
            chooses = value and _could_mean_lora(key, lora_is_on)
            holds = not chooses or all(_name_in(item) in names for item in each(value))
        else:
            holds = not names or _equals(value, scale)
        if not holds:
            raise BadRequestError(
                f"The engine would ignore {quoted(key)}. In the body write {EXAMPLE}; "
                "in the custom attributes, adapter=ink,adapter_scale=0.7.",
                param=key,
            )


def _could_mean_lora(key: str, lora_is_on: bool) -> bool:
    return lora_is_on or "lora" in key


def _name_in(item: Any) -> Any:
    return item["name"] if isinstance(item, dict) and item.keys() == {"name"} else item


def _equals(value: Any, scale: float) -> bool:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value) == scale
    return False
