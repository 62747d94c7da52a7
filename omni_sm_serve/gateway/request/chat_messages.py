"""Adapts chat messages for a diffusion model, which reads only the user's messages and few spellings of a part."""

from collections.abc import Iterator
from typing import Any

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.protocol.values import Blob, Fields, each

_MEDIA = ("image_url", "video_url", "audio_url")


def translate(messages: Any) -> None:
    """Rewrites the parts of the user's messages in place, in the spelling that the engine reads."""
    for _, message in numbered(messages):
        if message.get("role") == "user" and isinstance(message.get("content"), list):
            message["content"] = [normalized for part in message["content"] for normalized in _normalize_part(part)]


def unread(messages: Any) -> Iterator[str]:
    """Yields the name of each message and part that a diffusion model would ignore."""
    for name, message in numbered(messages):
        content = message.get("content")
        if message.get("role") != "user" and content:
            yield name
        elif isinstance(content, list):
            for index, part in enumerate(content):
                if not isinstance(part, dict) or part.get("type") not in ("text", *_MEDIA):
                    yield f"{name}.content.{index}"


def numbered(messages: Any, prefix: str = "messages") -> Iterator[tuple[str, Fields]]:
    """Yields each message with its name, such as `messages.0`."""
    for index, message in enumerate(each(messages)):
        if isinstance(message, list):  # one conversation of a batch
            yield from numbered(message, f"{prefix}.{index}")
        elif isinstance(message, dict):
            yield f"{prefix}.{index}", message


def _normalize_part(part: Any) -> list[Any]:
    """Returns the part as `text`, `image_url`, `video_url` or `audio_url` parts.

    The engine has code for other spellings too, but its schema drops a message that has only those.
    """
    if isinstance(part, str):
        return [{"type": "text", "text": part}]
    if not isinstance(part, dict):
        return [part]
    kind, parts = part.get("type"), []
    if kind in ("text", "input_text") or part.get("text"):
        if not isinstance(part.get("text"), (str, Blob)):
            raise BadRequestError('A message has a text part without its "text".', param="messages")
        parts.append({"type": "text", "text": part["text"]})
    for name in _MEDIA:
        keys = (name, short := name.removesuffix("_url"), f"input_{short}")
        if kind in keys or any(map(part.get, keys)):
            parts.append({"type": name, name: {"url": _url_in(part, (*keys, "url"))}})
    return parts or [part]


def _url_in(part: Fields, keys: tuple[str, ...]) -> Any:
    value = next((part[key] for key in keys if part.get(key)), None)
    if isinstance(value, dict):
        value = value.get("url") or value.get("data")
    if not isinstance(value, (str, Blob)) or not value:
        raise BadRequestError(
            f'A media part of a message has no URL. Write "{keys[0]}": {{"url": ...}}.', param="messages"
        )
    return value
