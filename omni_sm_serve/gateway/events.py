"""Errors inside a stream of server-sent events, which the engine sends with a 200."""

import re

import msgspec

# Inside a JSON string a quote is escaped, so no text that a model writes can match.
_ERROR_EVENT = re.compile(rb'^data: (\{(?:"type": ?"[\w.]+", ?)?"error": ?\{.*)$', re.MULTILINE)


class _Details(msgspec.Struct):
    code: int | str | None = None


class _Event(msgspec.Struct):
    error: _Details


def error_in(chunk: bytes) -> tuple[int, bytes, bool] | None:
    """The error's status and JSON, and whether it is the chunk's first event."""
    if b'"error"' not in chunk or not (found := _ERROR_EVENT.search(chunk)):
        return None
    try:
        code = msgspec.json.decode(found[1], type=_Event).error.code
    except msgspec.DecodeError:  # it goes on in the next chunk
        code = None
    status = code if isinstance(code, int) and 400 <= code < 600 else 502
    return status, found[1], b"data:" not in chunk[: found.start()]
