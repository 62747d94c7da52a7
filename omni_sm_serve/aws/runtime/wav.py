"""Joins streamed audio into one playable WAV. The `wave` module reads neither float samples nor unsized headers."""

import struct
from collections.abc import Sequence

from omni_sm_serve.errors import InvocationError
from omni_sm_serve.protocol.media import sniff_type

_UNKNOWN_SIZES = (0, 0xFFFFFFFF)


def join(pieces: Sequence[bytes], rate: int = 0, channels: int = 1) -> bytes:
    """Returns one WAV from pieces, each of which is a whole WAV, a WAV whose header has no sizes, or bare samples.

    If none has a header, they are 16-bit samples of `channels` at `rate`.
    """
    if len(pieces) == 1 and pieces[0][:8] == b"RIFF" + struct.pack("<I", max(0, len(pieces[0]) - 8)):
        return pieces[0]
    form = struct.pack("<HHIIHH", 1, channels, rate, rate * channels * 2, channels * 2, 16)
    parts = []
    for piece in pieces:
        if sniff_type(piece) == "audio/wav":
            form, piece = _split(piece)
        parts.append(piece)
    return _chunk(b"RIFF", b"WAVE" + _chunk(b"fmt ", form) + _chunk(b"data", b"".join(parts)))


def _split(wav: bytes) -> tuple[bytes, bytes]:
    """Returns the format chunk and the samples."""
    form, start = b"", 12
    while start + 8 <= len(wav):
        name, size = struct.unpack_from("<4sI", wav, start)
        start += 8
        if name == b"data" and form:
            return form, wav[start:] if size in _UNKNOWN_SIZES else wav[start : start + size]
        if name == b"fmt ":
            form = wav[start : start + size]
        start += size + size % 2
    raise InvocationError("The reply holds a WAV header that is cut short.")


def _chunk(name: bytes, data: bytes) -> bytes:
    return name + struct.pack("<I", len(data)) + data + b"\0" * (len(data) % 2)
