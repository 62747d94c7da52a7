"""Finds the media in a request's body. A pipeline's own keys in extra_params are left to the pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omni_sm_serve.gateway.request.chat_messages import numbered
from omni_sm_serve.gateway.request.guards import Slot
from omni_sm_serve.protocol.fields import Role, media_in
from omni_sm_serve.protocol.routes import VOICES, Route
from omni_sm_serve.protocol.values import Blob, Fields, Upload, each


@dataclass(frozen=True)
class MediaInput:
    """Describes one input file of a request."""

    slot: Slot
    role: Role
    # The name by which the caller knows it.
    field: str
    # Whether the engine wants bare base64 here, and not a data URL.
    bare: bool = False


_PARTS = {"image_url": Role.IMAGE, "audio_url": Role.AUDIO, "video_url": Role.VIDEO}


def find_media(route: Route, fields: Fields, *, users_alone: bool) -> list[MediaInput]:
    """Returns each input file. With `users_alone`, only the user's messages of a chat are searched."""
    found = list(_in_messages(fields.get("messages"), users_alone)) if route.is_chat else []
    items = each(fields.get("items")) if route.speaks else []
    for holder in (fields, *items):
        if isinstance(holder, dict):
            found += _named(holder, media_in(route.body))
    return found


def is_voice_sample(route: Route, item: MediaInput) -> bool:
    return route is VOICES and item.role is Role.AUDIO


def _named(holder: Fields, roles: dict[str, Role]) -> Iterator[MediaInput]:
    for name, role in roles.items():
        if name in holder:
            yield from (MediaInput(slot, role, name) for slot in _leaves(holder, name, name))


def _leaves(holder: Any, index: Any, name: str) -> Iterator[Slot]:
    value = holder[index]
    if isinstance(value, list):
        for position in range(len(value)):
            yield from _leaves(value, position, name)
    elif isinstance(value, dict):
        for key in value.keys() & {"url", *_PARTS}:
            yield from _leaves(value, key, name)
    elif isinstance(value, (str, Blob, Upload)) and value:
        yield Slot(holder, index, name)


def _in_messages(messages: Any, users_alone: bool) -> Iterator[MediaInput]:
    for _, message in numbered(messages):
        if isinstance(message.get("content"), list) and (message.get("role") == "user" or not users_alone):
            for part in message["content"]:
                if isinstance(part, dict):
                    yield from _in_part(part)


def _in_part(part: Fields) -> Iterator[MediaInput]:
    for name in part.keys() & _PARTS.keys():
        if part.get("type", name) == name and isinstance(part[name], (str, Blob)):  # a diffusion stage reads only this
            part["type"], part[name] = name, {"url": part[name]}
    yield from _named(part, _PARTS)
    if isinstance(part.get("image"), (str, Blob)):
        yield MediaInput(Slot(part, "image", "image"), Role.IMAGE, "image", bare=True)
