"""Detects the format of a request's body, and parses it."""

import re

from python_multipart.multipart import parse_options_header

from omni_sm_serve.errors import BadRequestError, UnsupportedEncodingError, quoted
from omni_sm_serve.gateway.request import forms
from omni_sm_serve.protocol import jsoncodec, multipart, text
from omni_sm_serve.protocol.routes import INVOCATIONS, Route
from omni_sm_serve.protocol.values import Fields

_COMPRESSED = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f": "zstd"}
_ENCODINGS = re.compile(rb"gzip|zstd|deflate|compress|\bbr\b", re.IGNORECASE)
_FORM_TYPES = (b"multipart/form-data", b"application/x-www-form-urlencoded")


def parse_body(body: bytes, headers: dict[bytes, bytes], route: Route) -> Fields | None:
    """Returns the body's fields, or None if it goes to the engine unread. The bytes outrank the content type."""
    if not body:
        return {} if route.form else None
    if route is INVOCATIONS or not route.any_body:
        check_encoding(body, headers.get(b"content-encoding", b""))
    kind, options = _content_type(headers)
    charset = text.charset_of(headers.get(b"content-type", b""))
    if kind.endswith(b"json") or jsoncodec.looks_like_object(body):
        fields = jsoncodec.decode(body, charset=charset)
        if isinstance(fields, dict):
            return fields
        if not route.any_body:
            raise BadRequestError("The body must be a JSON object.")
    if route.any_body:
        return None
    if route.form and (b"boundary" in options or body.startswith(b"--")):
        boundary = options.get(b"boundary") or body[:256].splitlines()[0][2:]
        return forms.collect(multipart.read_multipart(body, boundary, charset), route.form)
    if route.form and kind in _FORM_TYPES:
        return forms.collect(multipart.read_urlencoded(body, charset), route.form)
    wanted = "a JSON object or a form" if route.form else "a JSON object"
    raise BadRequestError(
        f"{route.path} takes {wanted}, and this body (content type {quoted(kind.decode('latin-1'))}) is not one."
    )


def _content_type(headers: dict[bytes, bytes]) -> tuple[bytes, dict[bytes, bytes]]:
    content_type = headers.get(b"content-type", b"")
    kind, options = (content_type, {}) if content_type == b"application/json" else parse_options_header(content_type)
    return kind.lower(), {key.lower(): value for key, value in options.items()}


def check_encoding(body: bytes, declared: bytes) -> None:
    """Raises if the body is compressed.

    The bytes decide first, as SageMaker drops Content-Encoding and some clients send it with a plain body.
    """
    encoding = _COMPRESSED.get(body[:3])
    if declared and not encoding and not body.startswith((b"{", b"--")) and (found := _ENCODINGS.search(declared)):
        encoding = found[0].decode()
    if encoding:
        raise UnsupportedEncodingError(f"The body is compressed with {encoding}. Send it uncompressed.")
