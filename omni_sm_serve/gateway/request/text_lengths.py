"""Bounds the length of every text that the engine tokenises or stores. It would block all callers meanwhile."""

from typing import Any

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import TooLargeError, quoted
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.fields import Kind, kind_of, rules_of
from omni_sm_serve.protocol.routes import SPEECH, Lora, Route
from omni_sm_serve.protocol.values import Blob, Fields, each

# These keys of a message hold media or tensors as bare base64.
_NOT_TEXT = frozenset({"data", "file_data", "image_embeds", "audio_embeds"})
_LONGEST_WORD = 32


def check(route: Route, fields: Fields, profile: EngineProfile) -> None:
    """Raises if a text is over its limit, at any depth. A language model's prompt may be far longer than others."""
    is_for_language_model = route.lora in (Lora.MODEL, Lora.EITHER) and profile.kind != "diffusion"
    if route is SPEECH:  # its handler splits the text, and bounds one that it cannot split
        check_length("input", _length(fields.get("input")), limits.SPEECH_CHARS)
        fields = {name: value for name, value in fields.items() if name != "input"}
    _check(fields, limits.CONVERSATION_CHARS if is_for_language_model else limits.PROMPT_CHARS)


def _check(holder: Fields, most_in_prompt: int) -> None:
    for name, value in holder.items():
        rules = rules_of(name)
        is_prompt = rules.is_prompt or kind_of(name) is Kind.PROMPT
        if most := most_in_prompt if is_prompt else rules.max_chars:
            check_length(name, _length(value), most)
        elif isinstance(value, str) and kind_of(name) is None and name not in _NOT_TEXT:
            check_length(name, len(value), limits.CONVERSATION_CHARS)
        if not is_prompt and isinstance(value, (dict, list)):
            for item in each(value):
                if isinstance(item, dict):
                    _check(item, most_in_prompt)


def check_length(name: str, length: int, most: int) -> None:
    if length > most:
        raise TooLargeError(f"{quoted(name)} has {length:,} characters; the limit is {most:,}.", param=name)


def _length(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_length, value))
    if isinstance(value, dict):
        return sum(_length(item) for key, item in value.items() if _may_hold_text(key, item))
    return len(value) if isinstance(value, (str, Blob)) else 0


def _may_hold_text(key: str, value: Any) -> bool:
    if key in ("role", "type") and isinstance(value, str):
        return len(value) > _LONGEST_WORD
    is_media = key in _NOT_TEXT or kind_of(key) not in (None, Kind.PROMPT)
    return not is_media or (isinstance(value, dict) and not key.endswith("_embeds"))
