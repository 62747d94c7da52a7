"""Handles the routes that can give images. For a model that makes one at a time, it sends a request for each."""

import dataclasses
import secrets
from collections.abc import Awaitable, Callable

from omni_sm_serve.concurrency import on_results
from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway import forward, postprocess
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import default
from omni_sm_serve.gateway.request.call import CheckedRequest, EngineRequest
from omni_sm_serve.gateway.request.normalize import returns_images
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.fields import asks_for_stream
from omni_sm_serve.protocol.routes import CHAT, EDITS, IMAGES
from omni_sm_serve.protocol.values import Fields, each

Answer = Callable[[Core, Exchange, EngineRequest], Awaitable[None]]

_COUNTS = ("n", "num_outputs_per_prompt")


async def draw(core: Core, exchange: Exchange, answer: Answer = default.answer) -> None:
    """Answers with all the images that were asked for. `answer` gets a request that the engine can serve at once."""
    checked = await forward.read_and_check(core, exchange)
    route, fields, profile = checked.call.route, checked.fields, core.facts.profile
    if (count := _renders_for(checked, profile)) == 1:
        await answer(core, exchange, await forward.encode(core, exchange, checked))
        return
    if asks_for_stream(fields) or fields.get("response_format") == "file" or route not in (IMAGES, EDITS, CHAT):
        raise BadRequestError(
            "This model gives several images only in a whole JSON reply, and not in a batch. Set n to 1.", param="n"
        )
    seed = _whole_number(fields, "seed")
    seed = secrets.randbits(31) if seed is None else seed  # chat would use the deploy file's seed each time
    shared, replies = {name: value for name, value in fields.items() if name not in _COUNTS}, []
    for index in range(count):
        own = shared | {"n": 1, "seed": seed + index}
        request = await forward.encode(core, exchange, dataclasses.replace(checked, fields=own))
        body = await forward.collect(core, exchange, request, core.settings.max_body_bytes)
        replies.append(await on_results(jsoncodec.decode, await default.take(core, exchange, request, body)))
    body = b"".join(jsoncodec.encode(_join_chats(replies) if route is CHAT else _join_images(replies)))
    if output := exchange.call.attributes.output:
        await default.put_output(core, exchange, output, "application/json", body)
    else:
        kind, body = await on_results(postprocess.process_reply, request, "application/json", body, profile)
        await exchange.responder.whole(200, body, kind.encode())


def _renders_for(checked: CheckedRequest, profile: EngineProfile) -> int:
    route, fields = checked.call.route, checked.fields
    if profile.abilities.outputs_at_once != 1 or not returns_images(route, fields, profile):
        return 1
    return max(_whole_number(fields, name) or 1 for name in (_COUNTS if route.is_chat else ("n",)))


def _join_images(replies: list[Fields]) -> Fields:
    return replies[0] | {"data": [item for reply in replies for item in reply["data"]]}


def _join_chats(replies: list[Fields]) -> Fields:
    """Returns the first reply with all images as parts of one message, as other models give them, and all tokens."""
    contents = (choice["message"].get("content") for reply in replies for choice in reply["choices"])
    with_images = [content for content in contents if isinstance(content, list)]
    for parts in with_images[1:]:
        with_images[0] += parts
    usages = [reply.get("usage") or {} for reply in replies]
    for name in [name for name, count in usages[0].items() if type(count) is int]:
        usages[0][name] = sum(usage.get(name) or 0 for usage in usages)
    return replies[0]


def _whole_number(fields: Fields, name: str) -> int | None:
    """Returns the value of a field that has been validated, and is text if it came in a form."""
    text = str(next(reversed(each(fields.get(name))), ""))
    return None if not text else int(text) if text.lstrip("-").isdecimal() else int(float(text))
