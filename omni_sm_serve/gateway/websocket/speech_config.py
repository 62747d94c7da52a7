"""Reads a speech socket's session.config, which has the fields of a request for speech and a few of its own."""

import dataclasses
from typing import Literal

import msgspec

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.access_log import LogEntry
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request.call import CheckedRequest
from omni_sm_serve.gateway.speech.plan import Plan, language_code, plan_for, why_voice_varies
from omni_sm_serve.protocol.routes import SPEECH
from omni_sm_serve.protocol.values import Fields

Granularity = Literal["none", "sentence", "clause"]


class _Own(msgspec.Struct):
    stream_audio: bool | None = None
    word_timestamps: bool | None = None
    split_granularity: Granularity | None = None
    # The newest engine's other way to ask for speech before input.done.
    text_input_mode: Literal["buffered", "commitment"] | None = None


@dataclasses.dataclass(frozen=True)
class SpeechConfig:
    request: CheckedRequest
    profile: EngineProfile
    # After what a text is spoken without waiting for input.done.
    granularity: Granularity
    language: str
    has_timestamps: bool

    def plan_for(self, text: str) -> Plan:
        return plan_for(dataclasses.replace(self.request, fields=self.request.fields | {"input": text}), self.profile)


async def read_config(core: Core, entry: LogEntry, fields: Fields, reservation: ByteReservation) -> SpeechConfig:
    try:
        own = msgspec.convert({name: fields.pop(name, None) for name in _Own.__struct_fields__}, _Own, strict=False)
    except msgspec.ValidationError as error:
        raise BadRequestError(f"Invalid session config: {error}") from None
    fields |= {"input": "", "stream": bool(own.stream_audio), "stream_format": None}
    if own.word_timestamps:
        if fields.get("response_format") != "pcm":
            raise BadRequestError("word_timestamps needs response_format pcm.")
        fields |= {"word_timestamps": True, "stream": False}  # the engine aligns only a whole reply
    if fields["stream"]:
        core.hooks.check_stream()
    profile = core.facts.profile
    request = await core.pipeline.check_message(entry.call.posting_to(SPEECH), fields, reservation, entry)
    keeps_voice = own.text_input_mode == "commitment" or not why_voice_varies(request.fields, profile)
    granularity = own.split_granularity or ("sentence" if keeps_voice and fields.get("split", True) else "none")
    config = SpeechConfig(request, profile, granularity, language_code(fields), bool(own.word_timestamps))
    config.plan_for("")  # which refuses a wrong format, rate or speed
    return config
