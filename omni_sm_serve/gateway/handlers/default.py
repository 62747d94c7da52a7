"""Forwards a request whose route has no handler of its own, and returns the reply or stores it in S3."""

import functools
import sys

from omni_sm_serve.concurrency import SMALL, on_results
from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError, EngineError
from omni_sm_serve.gateway import forward, postprocess
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.request.call import EngineRequest
from omni_sm_serve.gateway.request.output_format import AS_LINK
from omni_sm_serve.gateway.usage.whole import measure
from omni_sm_serve.protocol.routes import AUDIO, IMAGES, INVOCATIONS, SPEECH

# What the engine's own /invocations says when it has no handler for a body, by kind of model.
_NO_HANDLER = ("openai_serving_completion", "Cannot find suitable handler", "keyword argument 'session_id'")


async def pass_on(core: Core, exchange: Exchange) -> None:
    await answer(core, exchange, await forward.prepare(core, exchange))


async def answer(core: Core, exchange: Exchange, request: EngineRequest) -> None:
    if not (output := exchange.call.attributes.output):
        await _deliver(core, exchange, request)
        return
    exchange.reservation.check_budget()  # so that results cannot pile up behind a stalled bucket
    result = await forward.collect(core, exchange, request, core.settings.max_body_bytes)
    await put_output(
        core, exchange, output, exchange.responder.content_type, await take(core, exchange, request, result)
    )


async def take(core: Core, exchange: Exchange, request: EngineRequest, body: bytes) -> bytes:
    """Counts what a whole reply of the engine holds, and returns it once the hook `after` has seen it."""
    content_type = exchange.responder.content_type
    if _is_measured(request):
        exchange.entry.usage.add(await on_results(measure, content_type, body, request.sample_rate))
    if any(request.sides_asked):
        exchange.responder.changes |= await on_results(postprocess.changed_size, request, content_type, body)
    return await core.hooks.run_after(request.for_hooks, content_type, body) if request.for_hooks else body


def _is_measured(request: EngineRequest) -> bool:
    route = request.call.route
    return request.call.method == "POST" and (route.renders or route.decodes) and not request.size_is_certain


async def put_output(core: Core, exchange: Exchange, output: str, content_type: str, result: bytes) -> None:
    """Stores the result at `output=` or for a link, and answers with its location."""
    attributes = exchange.call.attributes
    with exchange.reservation.holding(len(result)):
        if core.links and output == AS_LINK:
            reply = await core.links.publish(attributes.tenant, content_type, result)
        else:
            reply = {"outputs": await core.s3_media.put_result(output, content_type, result, attributes.output_order)}
    await exchange.responder.json(reply)


async def _deliver(core: Core, exchange: Exchange, request: EngineRequest) -> None:
    profile, responder = core.facts.profile, exchange.responder
    least = postprocess.min_bytes_to_process(request, profile)
    if responder.ignored_fields or request.for_hooks or _is_measured(request):
        least = 0
    if request.for_hooks and not core.hooks.allows_streams:  # nothing passes, whatever the engine makes of it
        body: bytes | None = await forward.collect(core, exchange, request, sys.maxsize)
    elif least is not None:
        body = await forward.collect_if_whole(core, exchange, request, least)
    else:
        await forward.stream(core, exchange, request)
        return
    if body is not None:
        body = await take(core, exchange, request, body)
        work = functools.partial(postprocess.process_reply, request, responder.content_type, body, profile)
        content_type, body = work() if len(body) <= SMALL else await on_results(work)
        await responder.whole(responder.status, body, content_type.encode("latin-1"))


async def answer_unrouted(core: Core, exchange: Exchange, request: EngineRequest) -> None:
    """Answers /invocations without `route=`.

    A chat goes to its route, and any other body to the engine's /invocations.
    """
    profile = core.facts.profile
    try:
        await _deliver(core, exchange, request)
    except EngineError as error:
        if request.call.route is not INVOCATIONS or not _found_no_handler(error, profile):
            raise
        raise BadRequestError(
            "The request names no route, and the engine has no handler for this body. Add route= to the custom "
            f"attributes, as in route={profile.main_route or IMAGES.path}, or set OMNI_SM_DEFAULT_ROUTE.",
            param="route",
        ) from None


def _found_no_handler(error: EngineError, profile: EngineProfile) -> bool:
    if error.status in (404, 415):
        return True
    if error.status == 500 and profile.kind == "diffusion":
        return True
    if error.status == 400 and profile.main_route in (SPEECH.path, AUDIO.path):  # it tries the body as a completion
        return True
    return any(sign in str(error) for sign in _NO_HANDLER)
