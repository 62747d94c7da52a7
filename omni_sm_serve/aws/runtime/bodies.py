"""Encodes Python values for sending: JSON with inline attachments, or the messages of a bidirectional stream."""

import base64
import json
import mimetypes
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from omni_sm_serve.errors import InvocationError
from omni_sm_serve.protocol import media
from omni_sm_serve.protocol.fields import Kind, kind_of

Body = Mapping[str, Any]
Messages = Sequence[Body | bytes]

# Under these keys the engine reads bare base64, not a data URL: chat's input_audio, and sockets' frames and samples.
_BARE_BASE64_KEYS = ("data", "audio")


def to_json(body: Body) -> str:
    """Encodes the body as JSON. A Path or bytes, at any depth, becomes inline media."""
    try:
        return json.dumps(_inline(body, ""), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InvocationError(f"The request cannot be written as JSON: {error}") from None


def messages_for(path: str, body: Body | Messages) -> Messages:
    """Returns the messages to send on a socket.

    The speech and video sockets also accept the body of the matching HTTP route.
    """
    if not isinstance(body, Mapping):
        return body
    if "type" in body:
        return [body]
    if path == "/v1/audio/speech/stream":
        config = {"split_granularity": "none", **body}  # one sentence is one file, in every format
        if not (text := config.pop("input", None)):
            raise InvocationError(f"{path} needs the text to speak in the field `input`.")
        return [{"type": "session.config", **config}, {"type": "input.text", "text": text}, {"type": "input.done"}]
    if path == "/v1/realtime/video":
        return [{"type": "session.start", **body}]
    raise InvocationError(f"For {path}, give the messages to send as a list, each with its `type`.")


def attach_files(value: Any, name: str = "", locate: Callable[[str], Path] | None = None) -> Any:
    """Replaces each "@FILE" in a media field by a Path, which `locate` finds if it is given.

    Other fields stay, so that a prompt or a chat message may begin with an @.
    """
    if isinstance(value, dict):
        return {key: attach_files(item, key, locate) for key, item in value.items()}
    if isinstance(value, list):
        return [attach_files(item, name, locate) for item in value]
    is_file = isinstance(value, str) and value.startswith("@") and takes_media(name)
    return (locate or file_named)(value) if is_file else value


def takes_media(name: str) -> bool:
    return name in _BARE_BASE64_KEYS or kind_of(name) in (Kind.MEDIA, Kind.PATH)


def file_named(value: str) -> Path:
    return Path(os.path.expanduser(value.removeprefix("@")))


def _inline(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _inline(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_inline(item, key) for item in value]
    if isinstance(value, Path):
        return _attachment(read_file(value), key, mimetypes.guess_type(value)[0])
    return _attachment(value, key, None) if isinstance(value, bytes) else value


def _attachment(data: bytes, key: str, type_by_name: str | None) -> str:
    encoded = base64.b64encode(data).decode()
    if key in _BARE_BASE64_KEYS:
        return encoded
    content_type = media.sniff_type(data) or type_by_name or media.UNKNOWN_TYPE
    return f"data:{media.type_in_field(key, content_type)};base64,{encoded}"


def read_file(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvocationError(f"Could not read {path}: {error.strerror}.") from None
    if not data:
        raise InvocationError(f"{path} is empty.")
    return data
