"""Builds a request's body from the command line: --body, NAME=TEXT, NAME:=JSON and NAME=@FILE."""

import io
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from omni_sm_serve.aws.runtime.bodies import attach_files, file_named, read_file, takes_media
from omni_sm_serve.errors import InvocationError, quoted

_FIELD = re.compile(r"([^\s:=]+)(:?=)(.*)", re.DOTALL)
_UNDECODABLE = "cannot be decoded as UTF-8 or UTF-16. Save it as UTF-8."


def compose_body(body: str | None, fields: Sequence[str]) -> dict[str, Any] | list[Any]:
    """Returns the body, in which each field replaces the key of the same name. A repeated name gives a list."""
    given: dict[str, list[Any]] = {}
    for name, value in map(_field, fields):
        given.setdefault(name, []).append(value)
    base = {} if body is None else attach_files(_json(_source(body), "--body"), "")
    if isinstance(base, dict):
        return base | {name: values if len(values) > 1 else values[0] for name, values in given.items()}
    if isinstance(base, list) and not given and all(isinstance(message, dict) for message in base):
        return base
    raise InvocationError("--body takes a JSON object or, with no other fields, a list of a socket's messages.")


def _source(body: str) -> str | bytes:
    if body == "-":
        return sys.stdin.buffer.read()
    return read_file(file_named(body)) if body.startswith("@") else body


def _field(text: str) -> tuple[str, Any]:
    if not (match := _FIELD.fullmatch(text)):
        raise InvocationError(f"{quoted(text)} is not a field. Write NAME=TEXT, NAME:=JSON or NAME=@FILE.")
    name, sign, value = match.groups()
    if sign == ":=":
        return name, attach_files(_json(value, name), name)
    if not value.startswith("@") or takes_media(name):
        return name, attach_files(value, name)
    data = read_file(file_named(value))
    try:
        return name, io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().removesuffix("\n")
    except UnicodeDecodeError:
        raise InvocationError(f"{name} is not a media field, so {value[1:]} must be text. It {_UNDECODABLE}") from None


def _json(text: str | bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except UnicodeDecodeError:
        raise InvocationError(f"{name} {_UNDECODABLE}") from None
    except ValueError as error:
        raise InvocationError(f"{name} is not valid JSON: {error}.") from None
