"""Reads URL-encoded and multipart forms, and writes multipart ones. `gateway.request.forms` interprets the fields."""

import re
import secrets
from collections.abc import Iterable
from urllib.parse import unquote_to_bytes

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from omni_sm_serve.errors import BadRequestError, TooLargeError, quoted
from omni_sm_serve.protocol import limits, text
from omni_sm_serve.protocol.values import SLICE, Chunk, Upload, slices

Part = tuple[str, str | Upload]

_HEADER_BYTES = 8 * limits.KIB
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(;[ -~]*)?", re.ASCII)
# Names are escaped as browsers do it. So is the backslash, which the engine's parser reads as an escape.
_NAME_ESCAPES = {ord(char): f"%{ord(char):02X}" for char in '"\\\r\n\0'}


def check_part_count(count: int) -> None:
    if count > limits.FORM_PARTS:
        raise TooLargeError(f"The form has more than the limit of {limits.FORM_PARTS:,} parts.")


def read_urlencoded(body: bytes, charset: str | None) -> list[Part]:
    check_part_count(body.count(b"&") + 1)
    pairs = (pair.partition(b"=") for pair in body.rstrip(b"\r\n").split(b"&") if pair)
    return [(_unquote(name, _for_names(charset)), _unquote(value, charset)) for name, _, value in pairs]


def _for_names(charset: str | None) -> str | None:
    """Returns the charset of a form's field names. Clients write them as plain bytes even beside UTF-16 values."""
    return None if charset and charset.startswith("utf") else charset


def _unquote(data: bytes, charset: str | None) -> str:
    pieces, start = [], 0
    while start < len(data):
        end = start + SLICE
        if (escape := data.find(b"%", end - 2, end)) >= 0:
            end = escape
        pieces.append(unquote_to_bytes(data[start:end].replace(b"+", b" ")))
        start = end
    return _text(b"".join(pieces), "The form", charset)


def _text(data: bytes, what: str, charset: str | None) -> str:
    return "".join(text.decode(data, what, charset))


def read_multipart(body: bytes, boundary: bytes, charset: str | None) -> list[Part]:
    reader = _Reader(charset)
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: reader.add_header(reader.name, data[start:end]),
                "on_header_value": lambda data, start, end: reader.add_header(reader.value, data[start:end]),
                "on_header_end": reader.end_header,
                "on_part_data": lambda data, start, end: reader.chunks.append(data[start:end]),
                "on_part_end": reader.end_part,
                "on_end": reader.end,
            },
        )
        for piece in slices(body):
            parser.write(piece)
    except FormParserError as error:
        raise BadRequestError(
            f"The multipart body is malformed ({str(error)[:120]}). Its boundary must match the content type's."
        ) from None
    if not reader.complete:
        raise BadRequestError("The multipart body ends before its closing boundary.")
    return reader.parts


class _Reader:
    def __init__(self, charset: str | None) -> None:
        self.parts: list[Part] = []
        self.complete = False
        self.name, self.value = bytearray(), bytearray()
        self.chunks: list[Chunk] = []
        self._charset = charset
        self._headers: dict[bytes, bytes] = {}
        self._header_bytes = 0

    def add_header(self, target: bytearray, data: bytes) -> None:
        self._header_bytes += len(data)
        if self._header_bytes > _HEADER_BYTES:
            raise TooLargeError(f"A form part has more than the limit of {_HEADER_BYTES:,} bytes of headers.")
        target += data

    def end_header(self) -> None:
        self._headers[bytes(self.name).lower()] = bytes(self.value)
        self.name, self.value = bytearray(), bytearray()

    def end_part(self) -> None:
        _, options = parse_options_header(self._headers.get(b"content-disposition"))
        if b"name" not in options:
            raise BadRequestError("A form part has no name in its Content-Disposition header.")
        name = _text(options[b"name"], "A form part's name", _for_names(self._charset))
        content_type = self._headers.get(b"content-type", b"")
        value: str | Upload
        if b"filename" in options:
            filename = options[b"filename"].decode(errors="replace")  # only a label, which no result depends on
            value = Upload(filename, content_type.decode("latin-1") or None, self.chunks)
        else:
            value = _text(
                b"".join(self.chunks), f"The field {quoted(name)}", text.charset_of(content_type) or self._charset
            )
        self.parts.append((name, value))
        check_part_count(len(self.parts))
        self.chunks, self._headers, self._header_bytes = [], {}, 0

    def end(self) -> None:
        self.complete = True


def write_multipart(parts: Iterable[Part]) -> tuple[bytes, list[Chunk]]:
    """Returns the content type and the body. A file's bytes are referred to, not copied."""
    boundary = secrets.token_hex(16)
    chunks: list[Chunk] = []
    pending = bytearray()
    for name, value in parts:
        pending += f'--{boundary}\r\nContent-Disposition: form-data; name="{name.translate(_NAME_ESCAPES)}"'.encode()
        if isinstance(value, Upload):
            pending += f'; filename="{value.filename.translate(_NAME_ESCAPES)}"'.encode()
            if value.content_type and _MEDIA_TYPE.fullmatch(value.content_type):
                pending += f"\r\nContent-Type: {value.content_type}".encode()
            chunks += [bytes(pending + b"\r\n\r\n"), *value.chunks]
            pending = bytearray(b"\r\n")
        else:
            pending += b"\r\n\r\n" + value.encode() + b"\r\n"
    chunks.append(bytes(pending + f"--{boundary}--\r\n".encode()))
    return f"multipart/form-data; boundary={boundary}".encode(), chunks
