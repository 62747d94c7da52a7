"""Implements AWS's event stream framing. botocore cannot write it, and Smithy's writer needs Python 3.12."""

import json
import struct
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Mapping

from botocore.eventstream import EventStreamBuffer, EventStreamMessage

MEDIA_TYPE = "application/vnd.amazon.eventstream"
_STRING = 7


def payload_part(payload: bytes, **members: str) -> bytes:
    kind = {":message-type": "event", ":event-type": "PayloadPart", ":content-type": "application/octet-stream"}
    return _message(kind | members, payload)


def exception(name: str, members: Mapping[str, object]) -> bytes:
    kind = {":message-type": "exception", ":exception-type": name, ":content-type": "application/json"}
    return _message(kind, json.dumps(members).encode())


def _message(headers: Mapping[str, str], payload: bytes) -> bytes:
    block = b"".join(_header(name.encode(), value.encode()) for name, value in headers.items())
    # The 16 bytes are the two lengths and the two checksums.
    prelude = _with_checksum(struct.pack(">II", 16 + len(block) + len(payload), len(block)))
    return _with_checksum(prelude + block + payload)


async def signed_events(chunks: AsyncIterable[bytes]) -> AsyncIterator[EventStreamMessage]:
    """Yields a caller's events, each unwrapped from its signed envelope. An empty envelope ends the stream."""
    envelopes, events = EventStreamBuffer(), EventStreamBuffer()
    async for chunk in chunks:
        envelopes.add_data(chunk)
        for envelope in envelopes:
            if not envelope.payload:
                return
            events.add_data(envelope.payload)
            for event in events:
                yield event


def _header(name: bytes, value: bytes) -> bytes:
    return bytes([len(name)]) + name + struct.pack(">BH", _STRING, len(value)) + value


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
