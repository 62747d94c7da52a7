"""Handles the image routes. For a model that makes one image at a time, it sends a request for each."""

import dataclasses

from omni_sm_serve.concurrency import on_results
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway import forward, postprocess
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import default
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.fields import asks_for_stream
from omni_sm_serve.protocol.values import Fields, each


async def draw(core: Core, exchange: Exchange) -> None:
    checked = await forward.read_and_check(core, exchange)
    fields, profile = checked.fields, core.facts.profile
    count = _whole_number(fields, "n") if profile.abilities.outputs_at_once == 1 else None
    if not count or count == 1:
        await default.answer(core, exchange, await forward.encode(core, exchange, checked))
        return
    if asks_for_stream(fields) or fields.get("response_format") == "file":
        raise BadRequestError("This model gives several images only in a whole JSON reply. Set n to 1.", param="n")
    replies, seed = [], _whole_number(fields, "seed")
    for index in range(count):
        own = fields | {"n": 1} | ({} if seed is None else {"seed": seed + index})
        request = await forward.encode(core, exchange, dataclasses.replace(checked, fields=own))
        body = await forward.collect(core, exchange, request, core.settings.max_body_bytes)
        replies.append(await on_results(jsoncodec.decode, await default.take(core, exchange, request, body)))
    body = b"".join(jsoncodec.encode(replies[0] | {"data": [item for reply in replies for item in reply["data"]]}))
    if output := exchange.call.attributes.output:
        await default.put_output(core, exchange, output, "application/json", body)
    else:
        kind, body = await on_results(postprocess.process_reply, request, "application/json", body, profile)
        await exchange.responder.whole(200, body, kind.encode())


def _whole_number(fields: Fields, name: str) -> int | None:
    """Returns the value of a field that has been validated, and is text if it came in a form."""
    text = str(next(reversed(each(fields.get(name))), ""))
    return None if not text else int(text) if text.lstrip("-").isdecimal() else int(float(text))
