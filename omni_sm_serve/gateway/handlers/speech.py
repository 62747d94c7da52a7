"""Handles /v1/audio/speech. What the engine can answer by itself goes to it unchanged, and the rest is made here."""

import asyncio
import base64
import contextlib
import tempfile
from collections.abc import AsyncGenerator
from typing import IO, Any

import msgspec

from omni_sm_serve.concurrency import offload, on_disk, on_results
from omni_sm_serve.errors import IncompleteReplyError, RequestError, TooLargeError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import default
from omni_sm_serve.gateway.handlers.speech_pieces import Pieces
from omni_sm_serve.gateway.speech.encoding import Encoder, Joiner, Sound
from omni_sm_serve.gateway.speech.plan import Plan, plan_for
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.values import Fields


class Speech:
    def __init__(self) -> None:
        self._spare = asyncio.Semaphore(limits.SPARE_PIECES)

    async def speak(self, core: Core, exchange: Exchange) -> None:
        checked = await forward.read_and_check(core, exchange)
        size = exchange.reservation.size
        plan = await offload(size, plan_for, checked, core.facts.profile)
        if plan is None:
            await default.answer(core, exchange, await forward.encode(core, exchange, checked))
            return
        if core.voices:
            await exchange.unless_left(core.voices.use_cached(plan.fields, exchange.work.at_end))
        exchange.note_sent()
        pieces = Pieces(core, exchange, checked, plan)
        async with contextlib.aclosing(pieces.samples(self._spare)) as samples:
            if plan.delivery == "whole":
                await exchange.unless_left(_send_whole(core, exchange, plan, samples))
            else:
                await exchange.unless_left(_send_stream(exchange, plan, samples, pieces))


async def _encode(plan: Plan, samples: AsyncGenerator[Sound | bytes], file: IO[bytes] | Any) -> AsyncGenerator[int]:
    """Writes the reply to the file, and yields its sample rate after each write."""
    sound = await anext(samples, None)
    if not isinstance(sound, Sound):
        raise IncompleteReplyError
    rate, joiner = plan.rate or plan.format.rate_for(sound.rate), Joiner(sound)
    encoder = await on_results(Encoder, file, sound, plan.format, rate, plan.speed)
    async for item in samples:
        await on_results(encoder.write, joiner.next_piece() if isinstance(item, Sound) else joiner.add(item))
        yield rate
    await on_results(encoder.write, joiner.finish())
    await on_results(encoder.close)
    yield rate


def _content_type(plan: Plan, rate: int) -> str:
    return f"{plan.format.content_type}; rate={rate}" if plan.format.is_raw else plan.format.content_type


async def _send_whole(core: Core, exchange: Exchange, plan: Plan, samples: AsyncGenerator[Sound | bytes]) -> None:
    """Spools the reply, as a chapter would not fit in memory and its header needs its length."""
    output = exchange.call.attributes.output
    with tempfile.SpooledTemporaryFile(limits.SAGEMAKER_REPLY_BYTES) as file:
        async for rate in _encode(plan, samples, file):
            content_type = _content_type(plan, rate)
            if output and file.tell() > core.settings.max_body_bytes:
                raise TooLargeError("The speech is over the limit of OMNI_SM_MAX_BODY_MB. Ask for mp3 or opus.")
        if output:
            file.seek(0)
            await default.put_output(core, exchange, output, content_type, await on_disk(file.read))
        else:
            await exchange.responder.file(content_type, file)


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


async def _send_stream(exchange: Exchange, plan: Plan, samples: AsyncGenerator[Sound | bytes], pieces: Pieces) -> None:
    responder, pipe, is_events = exchange.responder, _Pipe(), plan.delivery == "sse"
    last = b""
    try:
        async for rate in _encode(plan, samples, pipe):
            if not (data := pipe.take()):
                continue
            if not responder.started:
                kind = "text/event-stream" if is_events else _content_type(plan, rate)
                await responder(
                    {"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind.encode())]}
                )
            if is_events:
                audio = base64.b64encode(data).decode()
                data = _event("delta", {"audio": audio, "response_format": plan.format_name, "sample_rate": rate})
            await responder({"type": "http.response.body", "body": data, "more_body": True})
        if is_events:
            usage = dict(pieces.usage) | {"total_tokens": pieces.usage.total()}
            last = _event("done", {"usage": usage} if pieces.usage else {})
    except RequestError as error:
        if not (is_events and responder.started):
            raise
        last = _event("error", {"error": {"message": str(error), "code": error.status, "partial_audio": True}})
    if not responder.started:
        raise IncompleteReplyError
    await responder({"type": "http.response.body", "body": last})


def _event(kind: str, fields: Fields) -> bytes:
    name = f"speech.audio.{kind}"
    return b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode({"type": name, **fields}))
