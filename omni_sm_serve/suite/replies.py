"""Whether a reply is complete, what media it holds, and the engine's count of its tokens."""

import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from omni_sm_serve.aws import Reply, Result
from omni_sm_serve.aws.runtime.assembly import read_reply
from omni_sm_serve.aws.runtime.sse import event_data
from omni_sm_serve.errors import OmniError
from omni_sm_serve.protocol import routes
from omni_sm_serve.suite.decoding import Decoded, MediaKind, decode_media

_PROMISED: dict[str, MediaKind] = {
    routes.SPEECH.path: "audio",
    routes.AUDIO.path: "audio",
    routes.IMAGES.path: "image",
    routes.EDITS.path: "image",
    routes.VIDEO.path: "video",
    routes.VIDEO_JOBS.path: "video",
}
# What reading JSON of the wrong shape raises.
MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Contents:
    media: list[Decoded]
    tokens: int | None


def inspect(route: str, reply: Reply) -> Contents:
    """Raises unless the reply is complete, all its media decodes, and it has the kind that the route is for."""
    try:
        result = read_reply(reply.content_type, [reply.body], None)
        _check_complete(result)
        tokens = max(filter(None, map(_tokens, result.documents)), default=None)
        media = [decode_media(data) for data in _files(result)]
    except (*MISSHAPEN, zipfile.BadZipFile) as error:
        raise OmniError(f"The reply is not well-formed {reply.content_type}: {error}") from None
    kind = _PROMISED.get(route.partition("?")[0])
    if kind and not any(item.kind == kind for item in media):
        raise OmniError(f"The reply holds no {kind}: it is {reply.content_type} and begins {reply.body[:60]!r}.")
    return Contents(media, tokens)


def is_event_stream(content_type: str) -> bool:
    return content_type.lower().startswith("text/event-stream")


def await_token(chunks: Iterable[bytes]) -> bool:
    """Reads a chat stream up to its first token, if it has one. Its first event has only a role."""
    for data in event_data(chunks):
        try:
            deltas = [choice["delta"] for choice in json.loads(data)["choices"]]
            if any(delta.get(key) for delta in deltas for key in ("content", "reasoning", "tool_calls")):
                return True
        except MISSHAPEN:
            continue  # `inspect` judges the reply, once the clock has stopped
    return False


def _check_complete(result: Result) -> None:
    """The engine reports each of these failures with status 200."""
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
    """Events are never counted, as one may hold many tokens. A speech stage's count is of codec tokens."""
    stage = document.get("metrics") or {}
    is_text = (stage.get("final_output_type") or document.get("modality") or "text") == "text"
    count = (document.get("usage") or {}).get("completion_tokens") or (is_text and stage.get("num_tokens_out"))
    return int(count) if count else None
