"""Decodes and encodes JSON. A body is always encoded again from what was checked, so a repeated key hides nothing."""

import codecs
import itertools
import re
import secrets
import string
from typing import Any

import msgspec

from omni_sm_serve.errors import BadRequestError, TooLargeError
from omni_sm_serve.protocol import limits, text
from omni_sm_serve.protocol.values import SLICE, Blob, Chunk, slices

_OPENS_AS_OBJECT = re.compile(rb"(?:\xef\xbb\xbf|\x00{0,2}\xfe\xff|\xff\xfe)?[\s\x00]*+\{")
_DATA_URL_PREFIX = re.compile(rb"data:(?:[\w/+.;=-]|\\/){0,100};base64,")
_BASE64 = (string.ascii_letters + string.digits + "+/=\r\n").encode()
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1, ord(","): 0}
_BLOB_BYTES = 32 * limits.KIB  # a string of twice this is always found
# Stands in for a Blob while the rest is parsed or written. No caller can know it.
_MARK = secrets.token_hex(16)


def looks_like_object(data: bytes) -> bool:
    return _OPENS_AS_OBJECT.match(data, 0, SLICE) is not None


def decode(data: bytes, what: str = "The body", charset: str | None = None) -> Any:
    """Parses JSON, and returns long base64 strings as Blobs. `what` names the data in an error."""
    if charset or not data.startswith(b'{"'):
        data = as_utf8(data, what, charset)
    spans = _blob_spans(data)
    if not spans:
        return _parse(data, what, data, spans)
    edges = [0, *itertools.chain.from_iterable(spans), len(data)]
    view = memoryview(data)
    pieces: list[Chunk] = [view[: edges[1]]]
    for index in range(len(spans)):
        pieces += [_mark(index).encode(), view[edges[2 * index + 2] : edges[2 * index + 3]]]
    blobs = {_mark(index): Blob(view[start:end]) for index, (start, end) in enumerate(spans)}
    return _restore(_parse(b"".join(pieces), what, data, spans), blobs)


def encode(value: Any) -> list[Chunk]:
    """Returns the JSON in chunks, so that Blobs are not copied."""
    blobs: list[Blob] = []

    def set_aside(blob: Blob) -> str:
        blobs.append(blob)
        return _MARK

    data = msgspec.json.encode(value, enc_hook=set_aside)
    if not blobs:
        return [data]
    first, *rest = data.split(_MARK.encode())
    return [first, *(chunk for blob, after in zip(blobs, rest, strict=True) for chunk in (blob.text, after))]


def as_utf8(data: bytes, what: str, charset: str | None) -> bytes:
    """Converts text to UTF-8, which is all that the parser reads. The parser itself validates what is UTF-8 already."""
    if text.encoding_of(data, charset) == "utf-8":
        return data
    return b"".join([piece.encode() for piece in text.decode(data, what, charset)])


def _mark(index: int) -> str:
    return f"{_MARK}{index:08}"


def _blob_spans(data: bytes) -> list[tuple[int, int]]:
    """Finds long strings of plain base64. The parser would copy each in one call, holding the GIL throughout."""
    spans = []
    position = 0
    while position + _BLOB_BYTES <= len(data):
        if data.find(b'"', position, position + _BLOB_BYTES) >= 0:
            position += _BLOB_BYTES
            continue
        start, end = data.rfind(b'"', 0, position) + 1, data.find(b'"', position)
        if end < 0:
            break
        prefix = _DATA_URL_PREFIX.match(data, start)
        payload = Blob(memoryview(data)[prefix.end() if prefix else start : end])
        whole_string = start > 1 and data[start - 2] != ord("\\")
        if whole_string and not any(piece.translate(None, _BASE64) for piece in payload.pieces()):
            spans.append((start, end))
        position = end
    return spans


def _restore(value: Any, blobs: dict[str, Blob]) -> Any:
    if isinstance(value, dict):
        if any(key in blobs for key in value):
            raise TooLargeError(f"A JSON key is longer than {_BLOB_BYTES // limits.KIB} KiB.")
        return {key: _restore(item, blobs) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore(item, blobs) for item in value]
    return blobs.get(value, value) if isinstance(value, str) else value


def _parse(data: bytes, what: str, original: bytes, spans: list[tuple[int, int]]) -> Any:
    _check_structure(data, what)
    try:
        return msgspec.json.decode(data)
    except UnicodeDecodeError:
        raise text.undecodable(what, "utf-8") from None
    except msgspec.DecodeError as error:
        problem, _, byte = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
        if problem.startswith("Invalid UTF-8"):
            raise text.undecodable(what, "utf-8") from None
        offset = int(byte.rstrip(")")) if byte else len(data)
        for start, end in spans:
            if offset > start:
                offset += end - start - len(_mark(0))
        if original.startswith((b"NaN", b"Infinity"), offset):
            problem = "JSON allows no NaN or Infinity, so put null or a number"
        line_start = original.rfind(b"\n", 0, offset) + 1
        before = slices(memoryview(original)[line_start:offset])
        column = sum(map(len, codecs.iterdecode(before, "utf-8", "replace"))) + 1
        line = original.count(b"\n", 0, line_start) + 1
        raise BadRequestError(f"{what} is not valid JSON: {problem[:200]} at line {line}, column {column}.") from None


def _check_structure(data: bytes, what: str) -> None:
    """Counts brackets and commas outside strings, before the parser builds anything."""
    if len(data) < limits.JSON_ELEMENTS and data.count(b"[") + data.count(b"{") <= limits.JSON_DEPTH:
        return
    if len(data) > limits.JSON_TEXT_BYTES:
        raise TooLargeError(
            f"{what} has more than the limit of {limits.JSON_TEXT_BYTES // limits.MIB} MiB of JSON besides its "
            "large base64 media."
        )
    elements = depth = 0
    in_string = False
    carry = b""
    for piece in slices(data):
        piece = (carry + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        carry = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        structure = b"".join(runs[in_string::2])
        in_string ^= len(runs) % 2 == 0
        elements += sum(map(structure.count, (b",", b"[", b"{")))
        depths = list(itertools.accumulate(map(_DEPTH_CHANGE.__getitem__, structure), initial=depth))
        depth = depths[-1]
        if max(depths) > limits.JSON_DEPTH:
            raise TooLargeError(f"{what} nests deeper than the limit of {limits.JSON_DEPTH} levels.")
        if elements > limits.JSON_ELEMENTS:
            raise TooLargeError(f"{what} has more than the limit of {limits.JSON_ELEMENTS:,} JSON elements.")
