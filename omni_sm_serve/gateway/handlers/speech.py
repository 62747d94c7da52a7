"""Handles /v1/audio/speech. What the engine can answer by itself goes to it unchanged, and the rest is made here."""

import asyncio
import base64
import contextlib
import functools
import re
import tempfile
from collections.abc import AsyncGenerator
from typing import IO, TYPE_CHECKING, Any

import msgspec

from omni_sm_serve.concurrency import offload, on_disk, on_results
from omni_sm_serve.errors import IncompleteReplyError, RequestError, TooLargeError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import default
from omni_sm_serve.gateway.handlers.speech_pieces import Pieces
from omni_sm_serve.gateway.responder import Headers
from omni_sm_serve.gateway.speech import truncation
from omni_sm_serve.gateway.speech.pcm import Joiner, Sound
from omni_sm_serve.gateway.speech.plan import Plan, plan_for
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.error_shape import error_body
from omni_sm_serve.protocol.values import Fields

if TYPE_CHECKING:
    from omni_sm_serve.gateway.speech.encoding import Encoder

Samples = AsyncGenerator[Sound | bytes]


class Speech:
    def __init__(self) -> None:
        self._spare = asyncio.Semaphore(limits.SPARE_PIECES)

    async def speak(self, core: Core, exchange: Exchange) -> None:
        checked = await forward.read_and_check(core, exchange)
        size = exchange.reservation.size
        plan = await offload(size, plan_for, checked, core.facts.profile)
        if re.fullmatch(r"[0-9]{1,9}", limit := str(checked.fields.get("max_new_tokens"))):
            exchange.responder.wrap(functools.partial(truncation.marking, int(limit)))
        if plan is None:
            await default.answer(core, exchange, await forward.encode(core, exchange, checked))
            return
        if core.voices:
            await exchange.unless_left(core.voices.use_cached(plan.fields, exchange.work.at_end))
        exchange.note_sent()
        pieces = Pieces(core, exchange, checked, plan)
        async with contextlib.aclosing(pieces.samples(self._spare)) as samples:
            if plan.delivery == "whole":
                await _send_whole(core, exchange, plan, samples, pieces)
            else:
                last = await exchange.unless_left(_send_stream(exchange, plan, samples, pieces))
                await exchange.responder({"type": "http.response.body", "body": last})


async def _encode(plan: Plan, samples: Samples, file: IO[bytes] | Any) -> AsyncGenerator[Sound]:
    """Writes the reply to the file, and yields its rate and channels after each write."""
    sound = await anext(samples, None)
    if not isinstance(sound, Sound):
        raise IncompleteReplyError
    joiner = Joiner(sound)
    made = Sound(plan.rate or plan.format.rate_for(sound.rate), 1 if plan.format.is_mono else sound.channels)
    encoder = await on_results(_new_encoder, plan, file, sound, made)
    async for item in samples:
        await on_results(encoder.write, joiner.next_piece() if isinstance(item, Sound) else joiner.add(item))
        yield made
    await on_results(encoder.write, joiner.finish())
    await on_results(encoder.close)
    yield made


def _new_encoder(plan: Plan, file: IO[bytes] | Any, sound: Sound, made: Sound) -> "Encoder":
    from omni_sm_serve.gateway.speech.encoding import Encoder  # FFmpeg takes 0.1 s and 25 MB to load

    return Encoder(file, sound, plan.format, made, plan.speed)


def _content_type(plan: Plan, made: Sound) -> str:
    return f"{plan.format.content_type}; rate={made.rate}" if plan.format.is_raw else plan.format.content_type


def _sound_headers(made: Sound) -> Headers:
    """Returns the headers in which the newest engine describes its audio."""
    return [(b"x-audio-sample-rate", b"%d" % made.rate), (b"x-audio-channels", b"%d" % made.channels)]


async def _send_whole(core: Core, exchange: Exchange, plan: Plan, samples: Samples, pieces: Pieces) -> None:
    """Spools the reply, as a chapter would not fit in memory and its header needs its length."""
    if output := exchange.call.attributes.output:
        exchange.reservation.budget.check_room(0)
    limit = core.settings.max_body_bytes if output else limits.SPEECH_BYTES
    with tempfile.SpooledTemporaryFile(limits.SAGEMAKER_REPLY_BYTES) as file:

        async def spool() -> Sound:
            async for made in _encode(plan, samples, file):  # noqa: B007
                if file.tell() > limit:
                    origin = " (OMNI_SM_MAX_BODY_MB)" if output else ""
                    raise TooLargeError(f"The speech is over {limit / limits.MIB:g} MB{origin}. Ask for mp3 or opus.")
            return made

        made = await exchange.unless_left(spool())
        if output:
            file.seek(0)
            exchange.responder.headers = list(pieces.headers.items())
            await default.put_output(core, exchange, output, _content_type(plan, made), await on_disk(file.read))
        else:
            headers = [*_sound_headers(made), *pieces.headers.items()]
            await exchange.responder.file(_content_type(plan, made), file, headers)


class _Pipe:
    """Collects what the encoder writes. It cannot seek, so that nothing is rewritten once it has been sent."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


async def _send_stream(exchange: Exchange, plan: Plan, samples: Samples, pieces: Pieces) -> bytes:
    """Sends the audio as it comes, and returns the last chunk of the reply."""
    responder, pipe, is_events = exchange.responder, _Pipe(), plan.delivery == "sse"
    try:
        async for made in _encode(plan, samples, pipe):
            if not (data := pipe.take()):
                continue
            if not responder.started:
                kind = "text/event-stream" if is_events else _content_type(plan, made)
                headers = [(b"content-type", kind.encode()), *_sound_headers(made)]
                await responder({"type": "http.response.start", "status": 200, "headers": headers})
            if is_events:
                about = {"response_format": plan.format_name, "sample_rate": made.rate, "channels": made.channels}
                data = _event("delta", {"audio": base64.b64encode(data).decode(), **about})
            await responder({"type": "http.response.body", "body": data, "more_body": True})
    except RequestError as error:
        if not (is_events and responder.started):
            raise
        said = msgspec.json.decode(error_body(error.status, str(error), param=error.param))["error"]
        return _event("error", {"error": said | {"partial_audio": True, "action": "discard"}})
    if not responder.started:
        raise IncompleteReplyError
    return _event("done", {"usage": pieces.usage} if pieces.usage else {}) if is_events else b""


def _event(kind: str, fields: Fields) -> bytes:
    name = f"speech.audio.{kind}"
    return b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode({"type": name, **fields}))
