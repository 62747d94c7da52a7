"""Parses the X-Amzn-SageMaker-Custom-Attributes header."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import lru_cache
from urllib.parse import unquote

from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.protocol import limits

HEADER = b"x-amzn-sagemaker-custom-attributes"

# Spaces may surround the "=", unless what follows them is the next pair.
_PAIR = re.compile(r"(?<![^\s,;])([^\s,;=]++)\s*=(?:\s++(?![\w.-]++\s*=))?([^\s,;]*)")
# Only in quotes can an S3 key hold a separator. Percent signs are part of the key.
_QUOTED_OUTPUT = re.compile(r"""(?<![^\s,;])output\s*=\s*(["'])(.*?)\1(?![^\s,;])""", re.IGNORECASE)
_LOOSE_WORD = re.compile(r"[\s,;]++([^\s,;=]++)(?!\s*=)")
_MISSPELLED_ROUTE = re.compile(r"""(?:^|[\s,;{"'])route["']?\s*:|^\s*/v1/[^\s,;=]*\s*$""", re.IGNORECASE)
_MISSPELLED_NAME = re.compile(r"""(?:^|[\s,;])(adapter)\s*:|(?:^|[\s,;{"'])(tenant)["']?\s*:""", re.IGNORECASE)
# It becomes part of keys in S3, and of a socket's query string.
_TENANT = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


@dataclass(frozen=True, slots=True)
class Attributes:
    route: str | None = None
    method: str | None = None
    adapter: str | None = None
    adapter_scale: str | None = None
    tenant: str | None = None
    output: str | None = None
    strict: bool = False
    # Whether the call is for a response stream although its body does not say so.
    stream: bool = False
    # A number that orders the requests for one `output`, such as the caller's time.
    output_order: int | None = None
    # All other pairs. They have no effect, and are kept to refuse one that was meant as `adapter`.
    others: tuple[tuple[str, str], ...] = field(default=(), compare=False)


_KEYS = frozenset(key.name for key in fields(Attributes)) - {"others"}


@lru_cache(maxsize=256)
def parse_attributes(header: str) -> Attributes:
    if len(header) > limits.ATTRIBUTE_CHARS:
        raise BadRequestError(f"Custom attributes are limited to {limits.ATTRIBUTE_CHARS} characters.")
    found: dict[str, str] = {}
    others = []
    for key, value in _pairs(header):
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
    if misspelled := _MISSPELLED_NAME.search(header):
        key, example = ("adapter", "ink") if misspelled[1] else ("tenant", "acme")
        raise BadRequestError(f"Custom attributes are key=value pairs, such as {key}={example}.", param=key)
    one_tenant(found.get("tenant"))
    strict = found.pop("strict", "false").lower()
    if strict not in ("true", "false"):
        raise BadRequestError(f"strict= takes true or false, not {quoted(strict)}.", param="strict")
    stream = found.pop("stream", "").lower() == "true"
    if (output_order := found.pop("output_order", None)) and not re.fullmatch(r"[0-9]{1,20}", output_order):
        raise BadRequestError(f"output_order= takes a whole number, not {quoted(output_order)}.", param="output_order")
    return Attributes(
        **found,
        strict=strict == "true",
        stream=stream,
        output_order=int(output_order) if output_order else None,
        others=tuple(others),
    )


def one_tenant(*given: str | None) -> str | None:
    """Returns the tenant that all these values name. Raises if one is not a tenant's name, or if they disagree."""
    names = sorted({name for name in given if name is not None})
    for name in names:
        if not _TENANT.fullmatch(name):
            raise _bad_tenant(name)
    if len(names) > 1:
        raise BadRequestError(f"Two tenants are named: {quoted(names[0])} and {quoted(names[1])}.", param="tenant")
    return names[0] if names else None


def _bad_tenant(name: str) -> BadRequestError:
    return BadRequestError(
        f"{quoted(name)} is not a tenant's name. That has up to 64 letters, digits and _.- and begins with a letter or "
        "a digit.",
        param="tenant",
    )


def _pairs(header: str) -> Iterator[tuple[str, str]]:
    for _, location in _QUOTED_OUTPUT.findall(header):
        yield "output", location
    rest = _QUOTED_OUTPUT.sub("", header)
    for pair in _PAIR.finditer(rest):
        key, value = pair[1].lower(), pair[2].strip("\"'")
        if key == "output" and (word := _LOOSE_WORD.match(rest, pair.end())):
            raise BadRequestError(
                f"output= ends at a space, comma or semicolon, and {quoted(word[1])} follows it. Put such a location "
                'in quotes: output="s3://my-bucket/red cat.png".',
                param="output",
            )
        if key == "tenant" and (word := _LOOSE_WORD.match(rest, pair.end())):  # "acme inc" must not become acme
            raise _bad_tenant(rest[pair.start(2) : word.end()])
        if key == "tenant" and value != pair[2] and pair[2] not in (f'"{value}"', f"'{value}'"):
            raise _bad_tenant(pair[2])
        yield key, value


def ignored_in(header: str) -> tuple[str, ...]:
    """Returns the fields that a reply's custom attributes list as ignored."""
    return tuple(unquote(name) for key, value in _pairs(header) if key == "ignored" for name in value.split("+"))


def stated_in(header: str, name: str) -> str | None:
    """Returns the value of one of a reply's custom attributes."""
    return next((unquote(value) for key, value in _pairs(header) if key == name), None)


def usage_in(header: str) -> dict[str, float]:
    """Returns the counts that a reply's custom attributes give as `usage=images:1+pixels:4096`."""
    counts = re.findall(r"(\w+):(\d+)(\.\d+)?", stated_in(header, "usage") or "")
    return {name: float(whole + rest) if rest else int(whole) for name, whole, rest in counts}


def is_truncated(header: str) -> bool:
    """Returns whether a reply's custom attributes say that the request's own limit has cut the speech."""
    return ("truncated", "true") in _pairs(header)
