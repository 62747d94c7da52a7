"""Translates the names in a speech request, and drops the voices that a clip or an embedding overrides.

OpenAI's clients must always send a `voice`, which would mislead the engine.
"""

import re
from collections.abc import Iterator, Mapping

from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.gateway.request.guards import Slot
from omni_sm_serve.protocol.routes import SPEECH_BATCH, Route
from omni_sm_serve.protocol.values import Fields, each

_VOICE_FIELDS = ("voice", "speaker")
_OPENAI_MODELS = re.compile(r"tts-1(-hd)?(-\d+)?|gpt-[\w.-]+-tts[\d-]*")
_TASKS_WITHOUT_CLIP = ("CustomVoice", "VoiceDesign")


def translate_names(fields: Fields, aliases: Mapping[str, str], abilities: Abilities) -> None:
    """Replaces OpenAI's model names, voice aliases and language codes, in place, by what the model takes."""
    if isinstance(model := fields.get("model"), str) and _OPENAI_MODELS.fullmatch(model):
        del fields["model"]
    for slot in voice_slots(fields):
        slot.replace(aliases.get(slot.value.strip().lower(), slot.value))
    names = dict(abilities.languages)
    for holder in _with_items(fields):
        if isinstance(language := holder.get("language"), str):
            holder["language"] = names.get(re.split("[-_]", language.strip().lower())[0], language)


def has_default_voice(abilities: Abilities) -> bool:
    """Returns whether the model may have a voice of its own, for which the name "default" stands."""
    return abilities.voice_source in (None, "built_in")


def speaking_voices(names: list[str], abilities: Abilities) -> list[str]:
    """Returns the listed voices without "default", if the model has no voice of its own for that to stand for."""
    return [name for name in names if name != "default" or has_default_voice(abilities)]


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
    for holder in _with_items(fields):
        for name in _VOICE_FIELDS:
            slot = Slot(holder[name], "id", name) if isinstance(holder.get(name), dict) else Slot(holder, name, name)
            if isinstance(slot.holder.get(slot.index), str):
                yield slot


def _with_items(fields: Fields) -> list[Fields]:
    """Returns the request's own fields, followed by those of each item if it is a batch."""
    return [fields, *(item for item in each(fields.get("items")) if isinstance(item, dict))]


def _item(item: Fields, batch: Fields, voices: Fields) -> Fields:
    own = {name: value for name, value in item.items() if value is not None}
    if _clones(batch | own):
        return _without_voice(own)
    return own if own.keys() & set(_VOICE_FIELDS) else own | voices


def _clones(fields: Fields) -> bool:
    return bool(fields.get("ref_audio")) and fields.get("task_type") not in _TASKS_WITHOUT_CLIP


def _without_voice(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name not in _VOICE_FIELDS}
