"""Decides whether the engine can answer a request for speech by itself, and if not, how the gateway makes the reply."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError, TooLargeError, quoted
from omni_sm_serve.gateway.request import languages
from omni_sm_serve.gateway.request.call import CheckedRequest
from omni_sm_serve.gateway.request.voice_fields import drop_unused_voice
from omni_sm_serve.gateway.speech import splitting
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.fields import asks_for_stream, names_where
from omni_sm_serve.protocol.speech_formats import SPEECH_FORMATS, SpeechFormat
from omni_sm_serve.protocol.values import Blob, Fields, as_text

# Each piece gets its own value for these, or none.
_OF_THE_REPLY = ("input", "stream", "stream_format", "response_format", "sample_rate", "speed")
_FOR_ONE_PIECE = names_where(lambda row: row.keeps_one_piece)
_PINNING_A_VOICE = ("voice", "ref_audio", "references", "speaker_embedding", "ref_audio_codes")
_SLOWEST, _FASTEST = 0.25, 4


@dataclass(frozen=True)
class Plan:
    texts: list[str]
    # What each piece's request is made from. It has no text.
    request: CheckedRequest
    # Whether a piece that the model cannot finish may be tried again in halves.
    may_split: bool
    # Whether the engine can take the request as the caller has sent it.
    fits_engine: bool
    format_name: str
    rate: int | None
    speed: float
    delivery: Literal["whole", "audio", "sse"]

    @property
    def format(self) -> SpeechFormat:
        return SPEECH_FORMATS[self.format_name]


def plan_for(checked: CheckedRequest, profile: EngineProfile) -> Plan:
    """Returns the plan. It leaves in the request only what the engine is to get, as the model wants it."""
    fields = checked.fields
    drop_unused_voice(fields)
    if isinstance(fields.get("language"), str) and (
        language := languages.for_model(fields.pop("language"), profile.abilities)
    ):
        fields["language"] = language
    split, name = fields.pop("split", True), fields.get("response_format", "wav")
    if not isinstance(split, bool):
        raise BadRequestError("split takes true or false.", param="split")
    if not isinstance(name, str) or name not in SPEECH_FORMATS:
        known = ", ".join(SPEECH_FORMATS)
        raise BadRequestError(f"response_format takes {known}, not {quoted(name, 20)}.", param="response_format")
    has_text = isinstance(fields.get("input"), str | Blob)  # if not, the engine says what is wrong
    text = as_text(fields["input"]) if has_text else ""
    obstacle = _why_one_piece(text, fields, profile) if split else "split is false"
    if obstacle and len(text) > limits.PROMPT_CHARS:
        raise TooLargeError(
            f"'input' has {len(text):,} characters; the limit is {limits.PROMPT_CHARS:,} as {obstacle}, so that it "
            "is spoken in one piece.",
            param="input",
        )
    texts = [text] if obstacle else splitting.pieces_of(text, language_code(fields))
    form, delivery, speed = SPEECH_FORMATS[name], _delivery(checked), _speed(fields)
    engine_can = form.engine_makes and (delivery == "whole" or checked.events or (form.engine_streams and speed == 1))
    fits_engine = not has_text or bool(len(texts) == 1 and engine_can and "sample_rate" not in fields)
    if fields.get("word_timestamps") and not fits_engine:
        raise BadRequestError(
            "word_timestamps goes only with the engine's own formats and rate.", param="word_timestamps"
        )
    own = {name: value for name, value in fields.items() if name not in _OF_THE_REPLY}
    if fits_engine and speed != 1:  # some models have a control of their own
        own["speed"], speed = speed, 1
    request, rate = replace(checked, fields=own, events=None), _rate(fields.get("sample_rate"), name)
    return Plan(texts, request, not obstacle, fits_engine, name, rate, speed, delivery)


def _why_one_piece(text: str, fields: Fields, profile: EngineProfile) -> str | None:
    if whole := [name for name in _FOR_ONE_PIECE if fields.get(name)]:
        return f"{whole[0]} is set"
    if splitting.has_speaker_tag(text):
        return "a piece would lose the tag of its speaker"
    return why_voice_varies(fields, profile)


def why_voice_varies(fields: Fields, profile: EngineProfile) -> str | None:
    """Returns why two generations with these fields may not have the same voice, or None if they do."""
    source = profile.abilities.voice_source
    if source == "description" or fields.get("task_type") == "VoiceDesign":
        return "a designed voice would change from piece to piece"
    if source != "built_in" and not any(_is_chosen(fields.get(name)) for name in _PINNING_A_VOICE):
        return "no voice is chosen, and the model might give each piece another"
    return None


def _is_chosen(voice: Any) -> bool:
    """Returns whether the value stands for a voice. The engine takes "default" for none."""
    return bool(voice) and not (isinstance(voice, str) and voice.strip().lower() == "default")


def language_code(fields: Fields) -> str:
    language = languages.find(str(fields["language"])) if fields.get("language") else None
    return language.code if language else "en"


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
