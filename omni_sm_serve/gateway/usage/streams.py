"""Measures a streamed reply of the engine as it passes: its seconds of audio, and its tokens."""

import base64
import contextlib
from typing import Any

import msgspec
from starlette.types import Message, Send

from omni_sm_serve.gateway.usage.counts import Usage, tokens_in

_WAV_HEADER_BYTES = 44


class _Delta(msgspec.Struct):
    content: Any = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None


class _Event(msgspec.Struct):
    """Describes the parts that count, in the events of all routes."""

    usage: Any = None
    # /v1/responses and /v1/messages have the usage inside these.
    response: dict[str, Any] | None = None
    message: dict[str, Any] | None = None
    audio: str | None = None
    modality: str | None = None
    choices: list[_Choice] | None = None


class StreamMeter:
    """Wraps the `send` of one reply. It leaves a whole reply alone, as `whole.measure` counts that."""

    def __init__(self, send: Send, usage: Usage, sample_rate: int | None, *, hides_usage: bool) -> None:
        """With `hides_usage`, it drops the event that holds only the usage, which the caller has not asked for."""
        self._send, self._usage, self._hides_usage = send, usage, hides_usage
        self._bytes_a_second = 2 * (sample_rate or 0)
        self._content_type = b""
        self._unread = bytearray()
        self._tokens: dict[str, int] = {}

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = dict(message.get("headers", ()))
            is_stream = message["status"] == 200 and b"content-length" not in headers
            self._content_type = headers.get(b"content-type", b"") if is_stream else b""
        elif self._content_type.startswith(b"audio/"):
            self._count_sound(message.get("body", b""))
        elif self._content_type.startswith(b"text/event-stream"):
            message = self._count_events(message)
        await self._send(message)

    def _count_events(self, message: Message) -> Message:
        self._unread.extend(message.get("body", b""))
        *events, self._unread[:] = self._unread.split(b"\n\n")
        shown = [event + b"\n\n" for event in events if not self._count_event(event)]
        if not self._hides_usage:
            return message
        return {**message, "body": b"".join(shown if message.get("more_body") else [*shown, self._unread])}

    def _count_event(self, text: bytearray) -> bool:
        """Counts one event, and returns whether it holds only the usage."""
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            event = msgspec.json.decode(text.partition(b"data:")[2], type=_Event)
            spoken = [choice.delta.content for choice in event.choices or () if choice.delta]
            for audio in [event.audio, *spoken] if event.modality == "audio" else [event.audio]:
                self._count_sound(base64.b64decode(audio) if isinstance(audio, str) else b"")
            # Each report is a total so far.
            totals = tokens_in(event.usage or (event.response or event.message or {}).get("usage"))
            self._usage.add({name: total - self._tokens.get(name, 0) for name, total in totals.items()})
            self._tokens |= totals
            return event.choices == [] and bool(event.usage)
        return False

    def _count_sound(self, data: bytes) -> None:
        if data.startswith(b"RIFF"):
            self._bytes_a_second, data = int.from_bytes(data[28:32], "little"), data[_WAV_HEADER_BYTES:]
        if self._bytes_a_second:
            self._usage.add({"audio_seconds": len(data) / self._bytes_a_second})
