"""Translates the names in a speech request, and drops the voices that a clip or an embedding overrides.

OpenAI's clients must always send a `voice`, which would mislead the engine.
"""

import re
from collections.abc import Mapping

from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.protocol.values import Fields, each

_OPENAI_MODELS = re.compile(r"tts-1(-hd)?(-\d+)?|gpt-[\w.-]+-tts[\d-]*")
_TASKS_WITHOUT_CLIP = ("CustomVoice", "VoiceDesign")


def translate_names(fields: Fields, aliases: Mapping[str, str]) -> None:
    """Replaces OpenAI's model names and voice aliases, in place, by what the model takes.

    Afterwards a voice's name is in `voice`, even if it came as `speaker` or as OpenAI's {"id": NAME}.
    """
    if isinstance(model := fields.get("model"), str) and _OPENAI_MODELS.fullmatch(model):
        del fields["model"]
    for holder in (fields, *(item for item in each(fields.get("items")) if isinstance(item, dict))):
        speaker = holder.pop("speaker", None)
        if (voice := holder.get("voice") or speaker) is not None:
            voice = voice.get("id", voice) if isinstance(voice, dict) else voice
            holder["voice"] = aliases.get(voice.strip().lower(), voice) if isinstance(voice, str) else voice


def speaking_voices(names: list[str], abilities: Abilities) -> list[str]:
    """Returns the listed voices without "default", if the model has no voice of its own for that to stand for."""
    return [name for name in names if name != "default" or abilities.voice_source in (None, "built_in")]


def drop_unused_voice(fields: Fields) -> None:
    """Removes the voice's name if a clip or an embedding decides the voice."""
    clones = fields.get("ref_audio") and fields.get("task_type") not in _TASKS_WITHOUT_CLIP
    if clones or fields.get("speaker_embedding"):
        fields.pop("voice", None)
