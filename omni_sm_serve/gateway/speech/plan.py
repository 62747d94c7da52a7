"""Decides whether the engine can answer a request for speech by itself, and if not, how the gateway makes the reply."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError, TooLargeError, quoted
from omni_sm_serve.gateway.request.call import CheckedRequest
from omni_sm_serve.gateway.speech import splitting
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.fields import asks_for_stream, names_where
from omni_sm_serve.protocol.speech_formats import SPEECH_FORMATS, SpeechFormat
from omni_sm_serve.protocol.values import Blob, Fields

# These describe the reply, which the gateway makes, so no piece gets them.
_OF_THE_REPLY = ("stream", "stream_format", "response_format", "sample_rate", "speed")
_FOR_ONE_PIECE = names_where(lambda row: row.keeps_one_piece)
_PINNING_A_VOICE = ("voice", "speaker", "ref_audio", "references", "speaker_embedding", "ref_audio_codes")
_SPEAKER_TAG = re.compile(r"\[S\d\]")
_SLOWEST, _FASTEST = 0.25, 4


@dataclass(frozen=True)
class Plan:
    texts: list[str]
    # The other fields of each piece's request.
    fields: Fields
    # Whether a piece that the model cannot finish may be tried again in halves.
    may_split: bool
    format_name: str
    rate: int | None
    speed: float
    delivery: Literal["whole", "audio", "sse"]

    @property
    def format(self) -> SpeechFormat:
        return SPEECH_FORMATS[self.format_name]


def plan_for(checked: CheckedRequest, profile: EngineProfile) -> Plan | None:
    """Returns the plan, or None if the engine can take the request as it is. It removes the gateway's own fields."""
    fields, split = checked.fields, checked.fields.pop("split", True)
    text, name = fields.get("input"), fields.get("response_format", "wav")
    text = b"".join(text.pieces()).decode() if isinstance(text, Blob) else text
    if not isinstance(split, bool):
        raise BadRequestError("split takes true or false.", param="split")
    if not isinstance(name, str) or name not in SPEECH_FORMATS:
        known = ", ".join(SPEECH_FORMATS)
        raise BadRequestError(f"response_format takes {known}, not {quoted(name, 20)}.", param="response_format")
    if not isinstance(text, str):
        return None  # the engine says what is wrong
    obstacle = _why_one_piece(text, fields, profile) if split else "split is false"
    if obstacle and len(text) > limits.PROMPT_CHARS:
        raise TooLargeError(
            f"'input' has {len(text):,} characters; the limit is {limits.PROMPT_CHARS:,} as {obstacle}, so that it "
            "is spoken in one piece.",
            param="input",
        )
    texts = [text] if obstacle else splitting.pieces_of(text, _language_code(fields, profile))
    form, delivery = SPEECH_FORMATS[name], _delivery(checked)
    is_engines_stream = form.engine_streams and fields.get("speed", 1) == 1
    engine_can = form.engine_makes and (delivery == "whole" or checked.events or is_engines_stream)
    if len(texts) == 1 and engine_can and "sample_rate" not in fields:
        return None
    if fields.get("word_timestamps"):
        raise BadRequestError(
            "word_timestamps goes only with the engine's own formats and rate.", param="word_timestamps"
        )
    own = {name: value for name, value in fields.items() if name not in _OF_THE_REPLY}
    return Plan(texts, own, not obstacle, name, _rate(fields.get("sample_rate"), name), _speed(fields), delivery)


def _why_one_piece(text: str, fields: Fields, profile: EngineProfile) -> str | None:
    if whole := [name for name in _FOR_ONE_PIECE if fields.get(name)]:
        return f"{whole[0]} is set"
    if _SPEAKER_TAG.search(text):
        return "a piece would lose the tag of its speaker"
    source = profile.abilities.voice_source
    if source == "description" or fields.get("task_type") == "VoiceDesign":
        return "a designed voice would change from piece to piece"
    if source != "built_in" and not any(_is_chosen(fields.get(name)) for name in _PINNING_A_VOICE):
        return "no voice is chosen, and the model might give each piece another"
    return None


def _is_chosen(voice: Any) -> bool:
    """Returns whether the value stands for a voice. The engine takes "default" for none."""
    voice = voice.get("id") if isinstance(voice, dict) else voice
    return bool(voice) and not (isinstance(voice, str) and voice.strip().lower() == "default")


def _language_code(fields: Fields, profile: EngineProfile) -> str:
    language = str(fields.get("language", "en"))
    codes = {name: code for code, name in profile.abilities.languages}
    return codes.get(language.title(), language.lower().partition("-")[0])


def _delivery(checked: CheckedRequest) -> Literal["whole", "audio", "sse"]:
    if (asked := checked.fields.get("stream_format")) not in (None, "audio", "sse"):
        raise BadRequestError(f"stream_format takes audio or sse, not {quoted(asked, 20)}.", param="stream_format")
    if checked.call.attributes.output:
        return "whole"
    return "audio" if asked == "audio" else "sse" if checked.events or asks_for_stream(checked.fields) else "whole"


def _rate(asked: Any, format_name: str) -> int | None:
    rates = SPEECH_FORMATS[format_name].rates
    if asked is None:
        return None
    if type(asked) not in (int, float, str) or not (text := str(asked).removesuffix(".0")).isdecimal():
        text = "0"
    if len(text) > 6 or int(text) not in rates:
        known = f"{rates[0]} to {rates[-1]}" if isinstance(rates, range) else ", ".join(map(str, rates))
        raise BadRequestError(f"For {format_name}, sample_rate takes {known}.", param="sample_rate")
    return int(text)


def _speed(fields: Fields) -> float:
    try:
        if _SLOWEST <= (speed := float(fields.get("speed", 1))) <= _FASTEST:
            return speed
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRequestError(f"speed takes {_SLOWEST} to {_FASTEST}.", param="speed")
