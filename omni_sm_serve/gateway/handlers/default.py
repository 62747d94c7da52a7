"""Forwards a request whose route has no handler of its own, and returns the reply or stores it in S3."""

import functools

from omni_sm_serve.concurrency import SMALL, on_results
from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError, EngineError
from omni_sm_serve.gateway import forward, postprocess
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.request.call import EngineRequest
from omni_sm_serve.protocol.routes import AUDIO, IMAGES, INVOCATIONS, SPEECH

# What the engine's own /invocations says when it has no handler for a body, by kind of model.
_NO_HANDLER = ("openai_serving_completion", "Cannot find suitable handler", "keyword argument 'session_id'")


async def pass_on(core: Core, exchange: Exchange) -> None:
    await answer(core, exchange, await forward.prepare(core, exchange))


async def answer(core: Core, exchange: Exchange, request: EngineRequest) -> None:
    if not (output := exchange.call.attributes.output):
        await _deliver(core, exchange, request)
        return
    exchange.reservation.budget.check_room(0)  # so that results cannot pile up behind a stalled bucket
    result = await forward.collect(core, exchange, request, core.settings.max_body_bytes)
    await put_output(core, exchange, output, exchange.responder.content_type, result)


async def put_output(core: Core, exchange: Exchange, output: str, content_type: str, result: bytes) -> None:
    """Stores the result at `output=`, and answers with its location."""
    with exchange.reservation.budget.holding(len(result)):
        stored = await core.s3_media.put_result(output, content_type, result, exchange.call.attributes.output_order)
    await exchange.responder.json({"outputs": stored})


async def _deliver(core: Core, exchange: Exchange, request: EngineRequest) -> None:
    profile, responder = core.facts.profile, exchange.responder
    least = 0 if responder.ignored_fields else postprocess.min_bytes_to_process(request, profile)
    if least is None:
        await forward.stream(core, exchange, request)
    elif (body := await forward.collect_if_whole(core, exchange, request, least)) is not None:
        work = functools.partial(postprocess.process_reply, request, responder.content_type, body, profile)
        content_type, body = work() if len(body) <= SMALL else await on_results(work)
        await responder.whole(responder.status, body, content_type.encode("latin-1"))


async def pass_on_unrouted(core: Core, exchange: Exchange) -> None:
    """Handles /invocations without `route=`.

    A chat goes to its route, and any other body to the engine's /invocations.
    """
    request = await forward.prepare(core, exchange)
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
