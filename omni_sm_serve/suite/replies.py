"""Verifies that a reply is complete and that all its media decodes, and counts its tokens."""

import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import av
from PIL import Image

from omni_sm_serve.aws import Reply, Result
from omni_sm_serve.aws.runtime.reply_parser import read_reply
from omni_sm_serve.aws.runtime.sse import event_data
from omni_sm_serve.errors import OmniError
from omni_sm_serve.protocol import routes
from omni_sm_serve.protocol.media import sniff_type

MediaKind = Literal["image", "audio", "video"]

_EXPECTED_MEDIA: dict[str, MediaKind] = {
    routes.SPEECH.path: "audio",
    routes.AUDIO.path: "audio",
    routes.IMAGES.path: "image",
    routes.EDITS.path: "image",
    routes.VIDEO.path: "video",
    routes.VIDEO_JOBS.path: "video",
}
# Reading JSON of the wrong shape raises one of these.
SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Decoded:
    """Describes one media file that decoded in full."""

    kind: MediaKind
    description: str
    seconds: float = 0  # of audio


@dataclass(frozen=True)
class Contents:
    """Holds a reply's decoded media, and the engine's count of its tokens."""

    media: list[Decoded]
    tokens: int | None


def verify_reply(route: str, reply: Reply) -> Contents:
    """Returns the reply's contents.

    Raises unless the reply is complete, all its media decodes, and it has the kind of media that the route makes.
    """
    try:
        result = read_reply(reply.content_type, [reply.body], None)
        _check_complete(result)
        tokens = max(filter(None, map(_tokens, result.documents)), default=None)
        media = [decode_media(data) for data in _files(result)]
    except (*SHAPE_ERRORS, zipfile.BadZipFile) as error:
        raise OmniError(f"The reply is not well-formed {reply.content_type}: {error}") from None
    kind = _EXPECTED_MEDIA.get(route.partition("?")[0])
    if kind and not any(item.kind == kind for item in media):
        raise OmniError(f"The reply holds no {kind}: it is {reply.content_type} and begins {reply.body[:60]!r}.")
    return Contents(media, tokens)


def is_event_stream(content_type: str) -> bool:
    return content_type.lower().startswith("text/event-stream")


def await_token(chunks: Iterable[bytes]) -> bool:
    """Reads a chat stream up to its first token, and returns whether it has one. The first event has only a role."""
    for data in event_data(chunks):
        try:
            deltas = [choice["delta"] for choice in json.loads(data)["choices"]]
            if any(delta.get(key) for delta in deltas for key in ("content", "reasoning", "tool_calls")):
                return True
        except SHAPE_ERRORS:
            continue  # `verify_reply` judges the reply, once the clock has stopped
    return False


def _check_complete(result: Result) -> None:
    """Raises for a failed item or an empty reply, both of which the engine sends with status 200."""
    if result.failures:
        raise OmniError(result.failures[0])
    if None in result.documents or not (result.media or result.text or result.documents):
        raise OmniError("The reply is empty.")


def _files(result: Result) -> Iterator[bytes]:
    for item in result.media:
        if item.content_type == "application/zip":  # several images, with response_format=file
            with zipfile.ZipFile(io.BytesIO(item.data)) as archive:
                yield from map(archive.read, archive.namelist())
        else:
            yield item.data


def _tokens(document: dict[str, Any]) -> int | None:
    """Returns the engine's count of text tokens.

    Events are not counted instead, as one may hold many tokens. A speech stage's count is left out, as it is of codec
    tokens.
    """
    stage = document.get("metrics") or {}
    is_text = (stage.get("final_output_type") or document.get("modality") or "text") == "text"
    count = (document.get("usage") or {}).get("completion_tokens") or (is_text and stage.get("num_tokens_out"))
    return int(count) if count else None


def decode_media(data: bytes) -> Decoded:
    """Decodes every frame and sample in memory, and describes the media. Raises if that fails."""
    # FFmpeg would also open text, as a playlist or as subtitles.
    if (content_type := sniff_type(data)) is None:
        raise OmniError(f"The reply's media is in no known format: {len(data):,} bytes that begin {data[:40]!r}.")
    try:
        return _image(data) if content_type.startswith("image/") else _audio_or_video(data)
    except (av.FFmpegError, Image.DecompressionBombError, OSError, SyntaxError, ValueError) as error:
        raise OmniError(f"The reply's {content_type} does not decode: {error}") from None


def _image(data: bytes) -> Decoded:
    with Image.open(io.BytesIO(data)) as image:
        image.load()
        return Decoded("image", f"{image.width}x{image.height} {image.format}")


def _audio_or_video(data: bytes) -> Decoded:
    with av.open(io.BytesIO(data), "r") as container:
        if container.streams.video:
            video = container.streams.video[0]
            sizes = [f"{frame.width}x{frame.height}" for frame in container.decode(video)]
            if len(sizes) < max(1, video.frames):  # the header's count, or 0 where it has none
                raise ValueError(f"it ends after {len(sizes)} frames")
            return Decoded("video", f"{sizes[0]}, {len(sizes)} frames")
        if container.streams.audio:
            pieces = [(frame.samples, frame.sample_rate) for frame in container.decode(audio=0)]
            if seconds := sum(samples / rate for samples, rate in pieces):
                return Decoded("audio", f"{seconds:.2f} s at {pieces[0][1]} Hz", seconds)
    raise ValueError("it is empty")
