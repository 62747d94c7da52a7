"""Parses each kind of reply that the engine gives, whole or streamed, into a Result."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from omni_sm_serve.aws.runtime import sse, wav
from omni_sm_serve.aws.runtime.result import Media, Result
from omni_sm_serve.errors import BadRequestError, InvocationError
from omni_sm_serve.protocol import media
from omni_sm_serve.protocol.speech_formats import SPEECH_FORMATS

OnText = Callable[[str], None]

_PLACEHOLDER = "<media>"
_PCM = ("pcm", "pcm16", "audio/pcm")
_RATE = re.compile(r";\s*rate=(\d{1,6})\b")
_TELEPHONE = {name: SPEECH_FORMATS[name].content_type for name in ("ulaw", "alaw")}
_JOINABLE = ("wav", *_PCM, *_TELEPHONE)
# These events carry the next chunk of audio, under one of these keys.
_AUDIO_EVENTS = ("speech.audio.delta", "audio.chunk", "response.audio.delta", "response.output_audio.delta")
_AUDIO_KEYS = ("audio", "audio_b64", "data", "delta")
_TEXT_EVENTS = ("response.text.delta", "response.output_text.delta", "transcription.delta", "ar_delta")
# On routes that send no [DONE], the type of a stream's last event ends in one of these.
_LAST_EVENTS = (".done", ".completed", ".incomplete", "_stop")


def read_reply(content_type: str, chunks: Iterable[bytes], asked_format: Any, on_text: OnText | None = None) -> Result:
    """Parses a whole reply or an event stream into a Result.

    `asked_format` is the request's response_format. It identifies raw PCM where the content type was lost, as it may be
    in S3.
    """
    parser = ReplyParser(on_text)
    kind = content_type.partition(";")[0].strip().lower()
    if kind != "text/event-stream":
        body = b"".join(chunks)
        if not body.startswith((b"data: ", b"event: ")):
            rate = _RATE.search(content_type)
            parser.add_body(kind, body, asked_format, int(rate[1]) if rate else None)
            return parser.result()
        chunks = [body]
    complete = False
    for data in sse.event_data(chunks):
        complete = data == b"[DONE]" or parser.add_event(data).endswith(_LAST_EVENTS)
    if not complete:
        raise InvocationError("The stream ended before its last event.")
    return parser.result()


@dataclass
class _Track:
    """Collects the pieces of one media file."""

    format: str | None = None
    rate: int | None = None
    pieces: list[bytes] = field(default_factory=list)
    channels: int = 1

    def finish(self) -> Media:
        # Samples can look like any file's first bytes, so PCM is never sniffed.
        if self.format in _PCM and not self.rate:  # a header with a guessed rate would play at the wrong speed
            return Media("audio/pcm", b"".join(self.pieces))
        if (law := _TELEPHONE.get(self.format or "", self.format)) in _TELEPHONE.values():
            return Media(str(law), b"".join(self.pieces))
        kind = "audio/wav" if self.format in _PCM else media.sniff_type(self.pieces[0])
        if kind == "audio/wav":
            return Media(kind, wav.join(self.pieces, self.rate or 0, self.channels))
        declared = self.format if self.format and "/" in self.format else media.UNKNOWN_TYPE
        return Media(kind or declared, b"".join(self.pieces))


class ReplyParser:
    """Collects the media, text and JSON documents of one reply, from its body or its events."""

    def __init__(self, on_text: OnText | None = None) -> None:
        self._on_text = on_text
        self._tracks: list[_Track] = []
        self._open: _Track | None = None
        self._text: list[str] = []
        self._documents: list[Any] = []
        self._failures: list[str] = []
        self._truncated = False

    def result(self) -> Result:
        files = tuple(track.finish() for track in self._tracks if track.pieces)
        ignored = [name for document in _objects(self._documents[:1]) for name in document.get("ignored_fields", ())]
        documents, failures = tuple(self._documents), tuple(self._failures)
        return Result(files, "".join(self._text), documents, failures, tuple(ignored), self._truncated)

    def add_body(self, kind: str, body: bytes, asked_format: Any, rate: int | None) -> None:
        if not body:
            return
        if "json" in kind or (body.startswith(b"{") and body.rstrip().endswith(b"}") and kind not in _PCM):
            if isinstance(document := _parse(body), dict):
                _raise_if_error("", document)
            self._add_document(document)
        elif kind.startswith("text/"):
            self._add_text(body.decode(errors="replace"))
        else:
            self._tracks.append(_Track(asked_format if asked_format in ("pcm", *_TELEPHONE) else kind, rate, [body]))

    def add_event(self, text: str | bytes) -> str:
        """Adds one JSON event, and returns its type. Raises InvocationError if the event reports an error."""
        event = _parse(text)
        if not isinstance(event, dict):
            self._documents.append(event)
            return ""
        kind = str(event.get("type", ""))
        _raise_if_error(kind, event)
        if kind in ("audio.start", "video.start"):
            self._begin(event.get("format"), event.get("sample_rate"), event.get("channels") or 1)
        elif kind in _AUDIO_EVENTS:
            track = self._open or self._begin(event.get("response_format") or event.get("format") or "pcm")
            track.rate = event.get("sample_rate") or event.get("sample_rate_hz") or track.rate
            if key := next((key for key in _AUDIO_KEYS if event.get(key)), None):
                self.add_piece(_take(event, key))
        elif kind in _TEXT_EVENTS:
            self._add_text(event.get("delta"))
        elif kind == "content_block_delta":
            self._add_text(event.get("delta", {}).get("text"))
        self._add_document(event)
        return kind

    def add_piece(self, data: bytes) -> None:
        if data:
            (self._open or self._begin(None)).pieces.append(data)

    def _begin(self, form: str | None, rate: int | None = None, channels: int = 1) -> _Track:
        """Starts a track, or continues the open one if both hold uncompressed samples of one kind.

        Compressed audio cannot be concatenated, so each of its sentences gets its own file. A sentence without audio
        states no rate.
        """
        last = self._open
        if last and form in _JOINABLE and last.format == form and rate in (None, last.rate):
            return last
        self._open = _Track(form, rate, channels=channels)
        self._tracks.append(self._open)
        return self._open

    def _add_document(self, document: Any) -> None:
        self._documents.append(document)
        if isinstance(document, dict):
            for choice in _objects(document.get("choices")):
                self._add_choice(choice, document.get("modality"))
            items = _objects(document.get("results"))
            self._truncated |= any(holder.get("truncated") is True for holder in (document, *items))
            for item in items:
                if item.get("status") == "error":
                    self._failures.append(f"Item {item.get('index')} failed: {item.get('error')}")
        self._take_files(document)

    def _add_choice(self, choice: dict[str, Any], modality: Any) -> None:
        message = choice.get("delta") or choice.get("message") or {}
        content = message.get("content")
        if modality == "audio" and "delta" in choice and content:
            self.add_piece(_take(message, "content"))
            return
        for text in (choice.get("text"), content, *(part.get("text") for part in _objects(content))):
            self._add_text(text)

    def _add_text(self, text: Any) -> None:
        if isinstance(text, str) and text:
            self._text.append(text)
            if self._on_text:
                self._on_text(text)

    def _take_files(self, value: Any, parent: str = "") -> None:
        for holder in _objects(value if isinstance(value, list) else [value]):
            for key, item in holder.items():
                if not isinstance(item, str):
                    self._take_files(item, key)
                elif item and _holds_file(parent, key, item):
                    self._tracks.append(_Track(holder.get("media_type"), pieces=[_take(holder, key)]))


def _holds_file(parent: str, key: str, text: str) -> bool:
    if key == "url":
        return text.startswith("data:")
    return key in ("b64_json", "audio_data") or (parent, key) == ("audio", "data")


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _parse(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvocationError(f"The reply is not valid JSON: {error}") from None


def _take(holder: dict[str, Any], key: str) -> bytes:
    """Decodes the base64 media under `key`, and leaves a placeholder in its place."""
    try:
        data = media.to_upload(key, holder[key]).read()
    except BadRequestError:
        raise InvocationError(f"The reply's {key} is not base64.") from None
    holder[key] = _PLACEHOLDER
    return data


def _raise_if_error(kind: str, event: dict[str, Any]) -> None:
    if not (kind.endswith("error") or event.get("error")):
        return
    error = event.get("error") or event
    details = error if isinstance(error, dict) else {"message": error if isinstance(error, str) else event}
    status = details.get("code")
    raise InvocationError(
        f"The container reported an error: {details.get('message', error)}",
        status=status if isinstance(status, int) else None,
    )
