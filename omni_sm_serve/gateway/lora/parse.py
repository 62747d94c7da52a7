"""Parses what a request says about adapters, in any of its spellings. Nothing here reads the disk."""

import math
import re
from dataclasses import dataclass
from typing import Any

from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.gateway.lora import ignored_keys
from omni_sm_serve.protocol import jsoncodec, limits
from omni_sm_serve.protocol.fields import NESTS
from omni_sm_serve.protocol.values import Fields, Repeated

# The engine's own spellings.
_NAME_KEYS = ("name", "lora_name", "adapter")
_PATH_KEYS = ("local_path", "path", "lora_path", "lora_local_path")
_SCALE_KEYS = ("scale", "lora_scale")
# The engine reads `lora` in some of the nested objects and ignores it in the rest. The gateway reads it in all.
KEYS = frozenset({"lora", "model", *NESTS, *ignored_keys.KEYS})
_LARGEST_SCALE = 1_000_000  # far beyond any use, and short of overflowing the weights
_JSON_START = re.compile(r'\s*(\{|\[\s*[]{"])')  # a name may begin with a bracket


@dataclass(frozen=True)
class LoraReference:
    """Holds one `lora` object, or a bare name. Its values are lists, as each may be given in several spellings."""

    names: list[str]
    paths: list[str]
    scales: list[float]
    unread: list[ignored_keys.IgnoredKey]


def read_references(values: list[Any]) -> tuple[list[LoraReference], list[list[LoraReference]]]:
    """Returns the references to single adapters, and the stacks. A list of one counts as a single adapter."""
    singles, stacks = [], []
    for value in values:
        if isinstance(value, str) and _JSON_START.match(value):
            value = jsoncodec.decode(value.encode(), "lora")
        members = value if isinstance(value, list) else [value]
        if len(members) > limits.STACKED_ADAPTERS:
            raise BadRequestError(
                f"lora lists {len(members)} adapters; the limit is {limits.STACKED_ADAPTERS}.", param="lora"
            )
        references = [_read_reference(member) for member in members]
        if len(references) < 2:
            singles += references
        elif all(reference.names or reference.paths for reference in references):
            stacks.append(references)
        else:
            raise _malformed()
    return singles, stacks


def _read_reference(value: Any) -> LoraReference:
    if isinstance(value, str):
        value = {"name": value}
    if not isinstance(value, dict):
        raise _malformed()
    names = [value[key] for key in _NAME_KEYS if value.get(key)]
    paths = [value[key] for key in _PATH_KEYS if value.get(key)]
    scales = [read_scale(value[key]) for key in _SCALE_KEYS if value.get(key) is not None]
    only_scale = scales and value.keys() <= set(_SCALE_KEYS)
    if not (names or paths or only_scale) or not all(isinstance(text, str) for text in names + paths):
        raise _malformed()
    return LoraReference(names, paths, scales, ignored_keys.find(value, ignored_keys.INNER_KEYS))


def read_scale(value: Any) -> float:
    try:
        scale = float(value)
    except (TypeError, ValueError, OverflowError):
        scale = math.nan
    if isinstance(value, bool) or not abs(scale) <= _LARGEST_SCALE:
        raise BadRequestError(
            f"An adapter's scale must be a number within ±{_LARGEST_SCALE:,}, not {quoted(value)}.", param="lora"
        )
    return scale


def take_lora(holder: Fields) -> list[Any]:
    value = holder.pop("lora", None)
    return [item for item in (value if isinstance(value, Repeated) else [value]) if item not in (None, "", [], "[]")]


def _malformed() -> BadRequestError:
    return BadRequestError(
        f'lora must name one adapter: {ignored_keys.EXAMPLE}. Or list several, in a form as JSON text: ["ink", "oil"].',
        param="lora",
    )
