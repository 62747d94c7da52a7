"""Where each route's body holds media. A pipeline's own keys in extra_params are left to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from omni_sm_serve.gateway.request.chat_messages import numbered
from omni_sm_serve.gateway.request.guards import Slot
from omni_sm_serve.protocol.routes import CHAT, VOICES, Lora, Route
from omni_sm_serve.protocol.values import Blob, Fields, Upload, each


class Role(Enum):
    IMAGE = auto()
    MASK = auto()
    VIDEO = auto()
    IMAGE_OR_VIDEO = auto()
    AUDIO = auto()


@dataclass(frozen=True)
class MediaInput:
    slot: Slot
    role: Role
    # Its name for the caller.
    field: str
    # Whether the engine wants bare base64 here, and not a data URL.
    bare: bool = False


FORM_FIELDS = {
    **dict.fromkeys(("image", "image[]", "url", "url[]", "reference_image", "image_reference"), Role.IMAGE),
    **dict.fromkeys(("input_reference", "input_references", "control_reference"), Role.IMAGE_OR_VIDEO),
    **dict.fromkeys(("video_reference", "source_video"), Role.VIDEO),
    **dict.fromkeys(("audio_reference", "source_audio", "audio_sample"), Role.AUDIO),
    "mask_image": Role.MASK,
}
_REFERENCES = {name: role for name, role in FORM_FIELDS.items() if name.endswith("_reference")}
_CLIPS = dict.fromkeys(("ref_audio", "ref_audio_2"), Role.AUDIO)
_PARTS = {"image_url": Role.IMAGE, "audio_url": Role.AUDIO, "video_url": Role.VIDEO}


def find_media(route: Route, fields: Fields, *, users_alone: bool) -> list[MediaInput]:
    """`users_alone` is for a chat whose other messages are not read."""
    if form := route.form:
        names = {name: role for name, role in FORM_FIELDS.items() if name in fields and form.knows(name)}
        return list(_named(fields, names))
    if route.speaks:
        holders = [fields, *(item for item in each(fields.get("items")) if isinstance(item, dict))]
        return [place for holder in holders for place in _named(holder, _CLIPS)]
    if route.lora is Lora.EITHER:
        return list(_in_messages(fields.get("messages"), users_alone)) + list(
            _named(fields, _CLIPS if route is CHAT else {})
        )
    return list(_named(fields, _REFERENCES)) if route.lora is Lora.FIELD and "type" in fields else []


def is_voice_sample(route: Route, place: MediaInput) -> bool:
    return route is VOICES and place.role is Role.AUDIO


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
