"""The X-Amzn-SageMaker-Custom-Attributes header."""

import re
from dataclasses import dataclass, field, fields
from functools import lru_cache

from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.protocol import limits

HEADER = b"x-amzn-sagemaker-custom-attributes"

# Spaces may surround the "=", unless what follows them is the next pair.
_PAIR = re.compile(r"(?<![^\s,;])([^\s,;=]++)\s*=(?:\s++(?![\w.-]++\s*=))?([^\s,;]*)")
_MISSPELLED_ROUTE = re.compile(r"""(?:^|[\s,;{"'])route["']?\s*:|^\s*/v1/[^\s,;=]*\s*$""", re.IGNORECASE)
_MISSPELLED_ADAPTER = re.compile(r"(?:^|[\s,;])adapter\s*:", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Attributes:
    route: str | None = None
    method: str | None = None
    adapter: str | None = None
    adapter_scale: str | None = None
    output: str | None = None
    # The caller's own pairs. They choose nothing, but a caller who meant `adapter` by one can be told.
    others: tuple[tuple[str, str], ...] = field(default=(), compare=False)


_KEYS = frozenset(key.name for key in fields(Attributes)) - {"others"}


@lru_cache(maxsize=256)
def parse_attributes(header: str) -> Attributes:
    if len(header) > limits.ATTRIBUTE_CHARS:
        raise BadRequestError(f"Custom attributes are limited to {limits.ATTRIBUTE_CHARS} characters.")
    found: dict[str, str] = {}
    others = []
    for key, value in _PAIR.findall(header):
        key, value = key.lower(), value.strip("\"'")
        if key not in _KEYS:
            others.append((key, value))
            continue
        if not value:
            raise BadRequestError(f"The custom attribute {key}= has no value.", param=key)
        if found.setdefault(key, value) != value:
            raise BadRequestError(
                f"The custom attribute {key} is given twice: {quoted(found[key])} and {quoted(value)}.", param=key
            )
    if "route" not in found and _MISSPELLED_ROUTE.search(header):
        raise BadRequestError("Custom attributes are key=value pairs, such as route=/v1/audio/speech.", param="route")
    if _MISSPELLED_ADAPTER.search(header):
        raise BadRequestError("Custom attributes are key=value pairs, such as adapter=ink.", param="adapter")
    return Attributes(**found, others=tuple(others))
