"""Finds the voice names in a speech request, and drops those that a clip or an embedding overrides.

OpenAI's clients must always send a `voice`, which would mislead the engine.
"""

from collections.abc import Iterator

from omni_sm_serve.gateway.request.guards import Slot
from omni_sm_serve.protocol.routes import SPEECH_BATCH, Route
from omni_sm_serve.protocol.values import Fields, each

_VOICE_FIELDS = ("voice", "speaker")
_TASKS_WITHOUT_CLIP = ("CustomVoice", "VoiceDesign")


def without_unused_voice(route: Route, fields: Fields) -> Fields:
    """Returns the fields without the voice's name wherever a clip or an embedding decides the voice.

    It takes one request, a socket's `session.config`, or a batch, whose items inherit what they do not set.
    """
    if route is not SPEECH_BATCH:
        return _without_voice(fields) if _clones(fields) or fields.get("speaker_embedding") else fields
    items = fields.get("items")
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return fields  # the engine will refuse it
    voices = {name: fields[name] for name in _VOICE_FIELDS if name in fields}
    return _without_voice(fields) | {"items": [_item(item, fields, voices) for item in items]}


def voice_slots(fields: Fields) -> Iterator[Slot]:
    """Yields the slot of each voice name, also in a batch's items and in OpenAI's {"id": NAME}."""
    for holder in (fields, *(item for item in each(fields.get("items")) if isinstance(item, dict))):
        for name in _VOICE_FIELDS:
            slot = Slot(holder[name], "id", name) if isinstance(holder.get(name), dict) else Slot(holder, name, name)
            if isinstance(slot.holder.get(slot.index), str):
                yield slot


def _item(item: Fields, batch: Fields, voices: Fields) -> Fields:
    own = {name: value for name, value in item.items() if value is not None}
    if _clones(batch | own):
        return _without_voice(own)
    return own if own.keys() & set(_VOICE_FIELDS) else own | voices


def _clones(fields: Fields) -> bool:
    return bool(fields.get("ref_audio")) and fields.get("task_type") not in _TASKS_WITHOUT_CLIP


def _without_voice(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name not in _VOICE_FIELDS}
