"""Handles /v1/audio/speech/batch. Each item is spoken like a request of its own, so it has every length and format."""

import asyncio
import base64
import contextlib
import dataclasses
import secrets
import tempfile
from collections.abc import Sequence
from typing import IO

import msgspec

from omni_sm_serve.concurrency import gather_or_cancel, offload, on_disk
from omni_sm_serve.engine_info import EngineFacts
from omni_sm_serve.errors import BadRequestError, RequestError
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.request import ignored_fields, model_support
from omni_sm_serve.gateway.request.call import CheckedRequest
from omni_sm_serve.gateway.speech.plan import Plan, plan_for
from omni_sm_serve.gateway.speech.synthesis import Synthesis
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.routes import SPEECH, SPEECH_BATCH
from omni_sm_serve.protocol.values import Blob, Fields

# Any other status, such as for an unknown model or a full queue, is the whole batch's.
_STATUSES_OF_AN_ITEM = (400, 413, 500, 502)
_COPY_BYTES = 3 * 256 * limits.KIB  # base64 has no padding after a multiple of three


async def speak_batch(core: Core, exchange: Exchange) -> None:
    checked = await forward.read_and_check(core, exchange)
    model_support.check_route(SPEECH, core.facts.profile)
    plans = await offload(exchange.reservation.size, _plans_for, checked, core.facts)
    exchange.note_sent()
    at_once = asyncio.Semaphore(core.admission.policy.capacity if core.admission else len(plans))

    async def speak(index: int, plan: Plan | str, audio: IO[bytes]) -> Fields:
        if isinstance(plan, str):
            return {"index": index, "status": "error", "error": plan}
        async with at_once:
            synthesis = Synthesis(core, exchange.scope, plan, waits_for_room=index > 0)
            return {"index": index} | await _speak(synthesis, audio)

    with contextlib.ExitStack() as stack:
        # All items together keep no more in memory than one reply does.
        room = limits.SAGEMAKER_BYTES // len(plans)
        reply, *audios = (stack.enter_context(tempfile.SpooledTemporaryFile(room)) for _ in range(len(plans) + 1))
        results = await exchange.unless_left(gather_or_cancel(map(speak, range(len(plans)), plans, audios)))
        await on_disk(_write_reply, reply, results, audios, exchange.responder.ignored_fields)
        await exchange.responder.file("application/json", reply)


def _plans_for(checked: CheckedRequest, facts: EngineFacts) -> list[Plan | str]:
    """Returns a plan for each item, which inherits from the batch what it does not set.

    An item with an unknown language gets its error instead, and fails alone, like one that the model does not speak.
    """
    items, most = checked.fields.get("items"), facts.profile.speech_batch_items
    if not isinstance(items, list) or not 1 <= len(items) <= most:
        raise BadRequestError(f"items takes a list of 1 to {most} (SM_VLLM_TTS_BATCH_MAX_ITEMS).", param="items")
    known = ignored_fields.known_names(SPEECH_BATCH, facts)

    def read(fields: Fields, prefix: str = "") -> Fields:
        given = {name: value for name, value in fields.items() if value is not None and name != "items"}
        return {name: value for name, value in given.items() if known is None or prefix + name in known}

    plans: list[Plan | str] = []
    call = checked.call.posting_to(SPEECH)
    for index, item in enumerate(items):
        try:
            if not isinstance(item, dict) or not isinstance(item.get("input"), str | Blob):
                raise BadRequestError('An item is an object with a text, such as {"input": "Hello."}.')
            fields = read(checked.fields) | read(item, "items.") | {"stream": False, "stream_format": None}
            plans.append(plan_for(dataclasses.replace(checked, call=call, fields=fields), facts.profile))
        except RequestError as error:
            if error.param != "language":
                raise type(error)(f"Item {index}: {error}", param=error.param) from None
            plans.append(str(error))
    return plans


async def _speak(synthesis: Synthesis, audio: IO[bytes]) -> Fields:
    try:
        await synthesis.write_to(audio)
    except RequestError as error:
        if error.status not in _STATUSES_OF_AN_ITEM:
            raise
        return {"status": "error", "error": str(error)}
    more = {"usage": synthesis.pieces.usage, "truncated": synthesis.pieces.is_truncated}
    return {"status": "success", "media_type": synthesis.content_type} | {name: it for name, it in more.items() if it}


def _write_reply(reply: IO[bytes], results: list[Fields], audios: Sequence[IO[bytes]], ignored: list[str]) -> None:
    """Writes the JSON piece by piece, as the audio may not fit in memory."""
    succeeded = sum(result["status"] == "success" for result in results)
    counts = {"total": len(results), "succeeded": succeeded, "failed": len(results) - succeeded}
    head = {"id": f"speech-batch-{secrets.token_hex(8)}", **counts} | ({"ignored_fields": ignored} if ignored else {})
    reply.write(b'%b,"results":[' % msgspec.json.encode(head)[:-1])
    for result, audio in zip(results, audios, strict=True):
        reply.write((b"," if result["index"] else b"") + msgspec.json.encode(result)[:-1])
        if result["status"] == "success":
            reply.write(b',"audio_data":"')
            audio.seek(0)
            while data := audio.read(_COPY_BYTES):
                reply.write(base64.b64encode(data))
            reply.write(b'"')
        reply.write(b"}")
    reply.write(b"]}")
