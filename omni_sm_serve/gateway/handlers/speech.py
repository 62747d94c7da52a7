"""Handles /v1/audio/speech. What the engine can answer by itself goes to it unchanged, and the rest is made here."""

import base64
import contextlib
import dataclasses
import functools
import tempfile

import msgspec

from omni_sm_serve.concurrency import offload, on_disk
from omni_sm_serve.errors import EngineError, IncompleteReplyError, RequestError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import default
from omni_sm_serve.gateway.responder import Headers
from omni_sm_serve.gateway.speech import splitting, truncation
from omni_sm_serve.gateway.speech.pcm import Sound
from omni_sm_serve.gateway.speech.plan import Plan, plan_for
from omni_sm_serve.gateway.speech.synthesis import Synthesis
from omni_sm_serve.models import reports_token_limit
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.error_shape import error_fields
from omni_sm_serve.protocol.fields import expects_streamed_pcm
from omni_sm_serve.protocol.routes import SPEECH
from omni_sm_serve.protocol.values import Fields


async def speak(core: Core, exchange: Exchange) -> None:
    checked = await forward.read_and_check(core, exchange)
    # Through SageMaker, the caller's choice of API says whether a stream is wanted.
    attributes = exchange.call.attributes
    may_stream = (attributes.stream or exchange.scope["path"].endswith(SPEECH.path)) and not attributes.output
    if may_stream and not core.hooks.after and expects_streamed_pcm(checked.fields):
        checked.fields["stream_format"] = "audio"
    plan = await offload(exchange.reservation.size, plan_for, checked, core.facts.profile)
    if limit := truncation.limit_in(checked.fields):
        exchange.responder.wrap(functools.partial(truncation.marking, limit))
    if plan.fits_engine:
        try:
            await default.answer(core, exchange, await forward.encode(core, exchange, checked))
            return
        except EngineError as error:
            if not (plan.may_split and reports_token_limit(str(error))):
                raise
        plan = dataclasses.replace(plan, texts=splitting.halves_of(plan.texts[0]), may_split=False)
    exchange.note_sent()
    synthesis = Synthesis(core, exchange.scope, plan)
    if plan.delivery == "whole":
        await _send_whole(core, exchange, synthesis)
    else:
        last = await exchange.unless_left(_send_stream(exchange, plan, synthesis))
        await exchange.responder({"type": "http.response.body", "body": last})


def _sound_headers(sound: Sound) -> Headers:
    """Returns the headers in which the newest engine describes its audio."""
    return [(b"x-audio-sample-rate", b"%d" % sound.rate), (b"x-audio-channels", b"%d" % sound.channels)]


async def _send_whole(core: Core, exchange: Exchange, synthesis: Synthesis) -> None:
    """Spools the reply, as a chapter would not fit in memory and its header needs its length."""
    with tempfile.SpooledTemporaryFile(limits.SAGEMAKER_BYTES) as file:
        if output := exchange.call.attributes.output:
            exchange.reservation.check_budget()
            limit = core.settings.max_body_bytes
            await exchange.unless_left(synthesis.write_to(file, limit, " (OMNI_SM_MAX_BODY_MB)"))
            file.seek(0)
            exchange.responder.headers = list(synthesis.pieces.headers.items())
            await default.put_output(core, exchange, output, synthesis.content_type, await on_disk(file.read))
        else:
            await exchange.unless_left(synthesis.write_to(file))
            headers = [*_sound_headers(synthesis.sound), *synthesis.pieces.headers.items()]
            await exchange.responder.file(synthesis.content_type, file, headers)


async def _send_stream(exchange: Exchange, plan: Plan, synthesis: Synthesis) -> bytes:
    """Sends the audio as it comes, and returns the last chunk of the reply."""
    responder, is_events = exchange.responder, plan.delivery == "sse"
    try:
        async with contextlib.aclosing(synthesis.stream()) as chunks:
            async for data in chunks:
                sound = synthesis.sound
                if not responder.started:
                    kind = "text/event-stream" if is_events else synthesis.content_type
                    headers = [(b"content-type", kind.encode()), *_sound_headers(sound)]
                    await responder({"type": "http.response.start", "status": 200, "headers": headers})
                if is_events:
                    about = {"response_format": plan.format_name, "sample_rate": sound.rate, "channels": sound.channels}
                    data = _event("delta", {"audio": base64.b64encode(data).decode(), **about})
                await responder({"type": "http.response.body", "body": data, "more_body": True})
    except RequestError as error:
        if not (is_events and responder.started):
            raise
        said = error_fields(error.status, str(error), param=error.param)
        return _event("error", {"error": said | {"partial_audio": True, "action": "discard"}})
    if not responder.started:
        raise IncompleteReplyError
    usage = synthesis.pieces.usage
    return _event("done", {"usage": usage} if usage else {}) if is_events else b""


def _event(kind: str, fields: Fields) -> bytes:
    name = f"speech.audio.{kind}"
    return b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode({"type": name, **fields}))
