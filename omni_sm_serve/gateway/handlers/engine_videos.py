"""Handles the video jobs that the engine keeps and queues, for callers without a tenant on a server without a store."""

import sys
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.jobs.stored_jobs import page_of
from omni_sm_serve.gateway.request import planned_usage
from omni_sm_serve.protocol import limits


async def create(core: Core, exchange: Exchange) -> None:
    checked = await forward.read_and_check(core, exchange)
    request = await forward.encode(core, exchange, checked)
    async with core.engine_jobs.reserved():
        reply = await forward.collect(core, exchange, request)
    exchange.entry.usage.add(request.planned | planned_usage.of_video(checked.fields))  # its end is not seen
    core.engine_jobs.add(reply)
    await exchange.responder.whole(exchange.responder.status, reply)


async def page(core: Core, exchange: Exchange) -> None:
    """Lists the engine's jobs, without those that it renders for a tenant."""
    request, call = await forward.prepare(core, exchange), exchange.call
    reply = await forward.collect(core, exchange, request, sys.maxsize)
    if not await core.job_runner.ids_in_engine():
        await exchange.responder.whole(exchange.responder.status, reply)
        return
    # The engine's page would count the hidden jobs, so the page is cut here.
    wanted = {name: value for name in ("after", "order") if (value := call.parameter(name))}
    request.call = replace(call, query=urlencode(wanted).encode())
    listed = msgspec.json.decode(await forward.collect(core, exchange, request, sys.maxsize))["data"]
    hidden = await core.job_runner.ids_in_engine()
    videos = [video for video in listed if video["id"] not in hidden]
    most = call.page_size(least=0, most=limits.PAGE_ITEMS) if call.parameter("limit") else len(videos)
    await exchange.responder.json(page_of(videos[:most], has_more=len(videos) > most))


async def delete(core: Core, exchange: Exchange) -> None:
    await forward.stream(core, exchange, await forward.prepare(core, exchange))
    if exchange.responder.status == 200:
        core.engine_jobs.forget(exchange.call.last_segment)
