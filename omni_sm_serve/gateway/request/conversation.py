"""A chat as a diffusion model reads it: the user's messages alone, and of their parts only a few spellings."""

from collections.abc import Iterator
from typing import Any

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.protocol.values import Blob, Fields, each

_MEDIA = ("image_url", "video_url", "audio_url")


def translate(messages: Any) -> None:
    for _, message in _numbered(messages):
        if message.get("role") == "user" and isinstance(message.get("content"), list):
            message["content"] = [_in_engines_words(part) for part in message["content"]]


def unread(messages: Any) -> Iterator[str]:
    for name, message in _numbered(messages):
        content = message.get("content")
        if message.get("role") != "user" and content:
            yield name
        elif isinstance(content, list):
            for index, part in enumerate(content):
                if not _is_read(part):
                    yield f"{name}.content.{index}"


def _numbered(messages: Any, prefix: str = "messages") -> Iterator[tuple[str, Fields]]:
    for index, message in enumerate(each(messages)):
        if isinstance(message, list):  # one conversation of a batch
            yield from _numbered(message, f"{prefix}.{index}")
        elif isinstance(message, dict):
            yield f"{prefix}.{index}", message


def _is_read(part: Any) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, str)
    if (kind := part.get("type")) in _MEDIA:
        return isinstance(part.get(kind), dict) and _is_file(part[kind].get("url"))
    is_text = "text" in part and kind in ("text", None)
    return is_text or any(_is_file(part.get(name.removesuffix("_url"))) for name in _MEDIA)


def _is_file(value: Any) -> bool:
    return isinstance(value, (str, Blob)) and bool(value)


def _in_engines_words(part: Any) -> Any:
    if _is_read(part) or not isinstance(part, dict):
        return part
    if part.get("type") == "input_text" and "text" in part:
        return {"type": "text", "text": part["text"]}
    for name in _MEDIA:
        short = name.removesuffix("_url")
        if part.get("type") in (name, short, f"input_{short}") or ("type" not in part and part.keys() & {name, short}):
            return {"type": name, name: {"url": _url_in(part, (name, short, f"input_{short}", "url"))}}
    return part


def _url_in(part: Fields, keys: tuple[str, ...]) -> Any:
    value = next((part[key] for key in keys if part.get(key)), None)
    if isinstance(value, dict):
        value = value.get("url") or value.get("data")
    if not _is_file(value):
        raise BadRequestError(
            f'A message has a part without its file. Write "{keys[0]}": {{"url": ...}}.', param="messages"
        )
    return value
