"""Detects the type of media, and converts it between bytes and text (a data URL or bare base64)."""

import binascii
import itertools
import mimetypes
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.protocol.speech_formats import SPEECH_FORMATS
from omni_sm_serve.protocol.values import SLICE, Blob, Chunk, Upload

UNKNOWN_TYPE = "application/octet-stream"

_DATA_URL = re.compile(r"data:([^,;]*)([^,]*),", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# The engine tells media kinds apart by content type and by file suffix, so a part needs both.
_FORMATS = (
    (rb"\x89PNG", "image/png", ".png"),
    (rb"\xff\xd8\xff", "image/jpeg", ".jpg"),
    (rb"GIF8", "image/gif", ".gif"),
    (rb"RIFF....WEBP", "image/webp", ".webp"),
    (rb"BM....\0\0\0\0", "image/bmp", ".bmp"),
    (rb"II\*\0|MM\0\*", "image/tiff", ".tiff"),
    (rb"....ftyp(heic|heix|mif1)", "image/heic", ".heic"),
    (rb"....ftypavi[fs]", "image/avif", ".avif"),
    (rb"RIFF....WAVE", "audio/wav", ".wav"),
    (rb"fLaC", "audio/flac", ".flac"),
    (rb"OggS", "audio/ogg", ".ogg"),
    (rb"\xff[\xf1\xf9]", "audio/aac", ".aac"),
    (rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", "audio/mpeg", ".mp3"),
    (rb"....ftypM4A", "audio/mp4", ".m4a"),
    (rb"....ftypqt", "video/quicktime", ".mov"),
    (rb"....ftyp", "video/mp4", ".mp4"),
    (rb"\x1aE\xdf\xa3", "video/webm", ".webm"),
    (rb"RIFF....AVI ", "video/x-msvideo", ".avi"),
)


def sniff_type(head: Chunk) -> str | None:
    return next((kind for magic, kind, _ in _FORMATS if re.match(magic, head[:16], re.DOTALL)), None)


def type_in_field(name: str, content_type: str) -> str:
    """Returns the type as audio in an audio field. MP4 and WebM hold either, and the engine goes by the type."""
    return content_type.replace("video/", "audio/") if "audio" in name else content_type


def suffix_for(content_type: str) -> str:
    if raw := [name for name, form in SPEECH_FORMATS.items() if form.is_raw and form.content_type == content_type]:
        return f".{raw[0]}"
    known = (suffix for _, kind, suffix in _FORMATS if kind == content_type)
    return next(known, None) or mimetypes.guess_extension(content_type) or ".bin"


def head_of(value: str | Blob) -> str:
    return value[:256] if isinstance(value, str) else next(Blob(value.text[:256]).pieces()).decode()


def is_web_url(value: Any) -> bool:
    return isinstance(value, str) and value[:8].lower().startswith(("http://", "https://"))


def is_inline(value: Any) -> bool:
    """Returns whether a value that passed the guards carries its media, rather than pointing at it."""
    return isinstance(value, Blob) or (isinstance(value, str) and not is_web_url(value))


def to_upload(name: str, value: str | Blob) -> Upload:
    url = _DATA_URL.match(head_of(value))
    start = url.end() if url else 0
    chunks: list[Chunk]
    try:
        if url and isinstance(value, str) and not url[2].lower().endswith(";base64"):
            chunks = [unquote_to_bytes(value[start:])]
        elif isinstance(value, Blob):
            pieces = value.pieces()
            chunks = list(_decode_base64(itertools.chain([next(pieces)[start:]], pieces)))
        else:
            chunks = list(_decode_base64(value[i : i + SLICE].encode() for i in range(start, len(value), SLICE)))
    except binascii.Error:
        chunks = []
    if not any(chunks):
        raise BadRequestError(f"{name} must hold a file: a data URL or base64. It is empty or not base64.", param=name)
    declared = url[1].strip().lower() if url else ""
    content_type = declared if declared not in ("", UNKNOWN_TYPE) else sniff_type(chunks[0]) or UNKNOWN_TYPE
    return Upload(name.removesuffix("[]") + suffix_for(content_type), content_type, chunks)


def _decode_base64(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Decodes base64 strictly, except that it allows white space, the URL-safe alphabet and missing padding."""
    rest = b""
    for piece in pieces:
        rest += piece.translate(_URL_SAFE, b" \t\r\n")
        whole = max(0, len(rest) - 4) // 4 * 4  # the last group waits, as it may hold the padding
        if b"=" in rest[:whole]:
            raise binascii.Error("padding before the end")
        if whole > SLICE // 2:
            yield binascii.a2b_base64(rest[:whole], strict_mode=True)
            rest = rest[whole:]
    yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)


def to_data_url(data: bytes, content_type: str | None) -> str | Blob:
    """Returns the data as a data URL, or as bare base64 if `content_type` is None."""
    view, step = memoryview(data), SLICE * 3
    encoded = (binascii.b2a_base64(view[i : i + step], newline=False) for i in range(0, len(data), step))
    text = b"".join([f"data:{content_type};base64,".encode() if content_type else b"", *encoded])
    return Blob(memoryview(text)) if len(text) > SLICE else text.decode()
