"""Handles the routes of video jobs that the gateway keeps in a store."""

import contextlib
import time

from starlette.datastructures import Headers

from omni_sm_serve.errors import BadRequestError, NotFoundError, quoted
from omni_sm_serve.gateway import forward
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import default
from omni_sm_serve.gateway.jobs.runner import JobRunner
from omni_sm_serve.gateway.jobs.stored_jobs import Jobs, is_open, new_id, page_of
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.values import Fields

_MP4 = "video/mp4"
_NOT_YET_KNOWN = (
    "completed_at",
    "expires_at",
    "error",
    "file_name",
    "inference_time_s",
    "action",
    "remixed_from_video_id",
)


class StoredVideos:
    def __init__(self, runner: JobRunner) -> None:
        self._runner = runner

    def _jobs(self, exchange: Exchange) -> Jobs:
        return self._runner.jobs.of_tenant(exchange.call.tenant)

    async def create(self, core: Core, exchange: Exchange) -> None:
        checked = await forward.read_and_check(core, exchange)
        video = _queued(checked.fields, next(iter(core.facts.base_names), ""))
        request = await core.pipeline.encode(checked, exchange.reservation.size)
        if request.selected:
            await exchange.unless_left(core.verifier.wait_for(request.selected.adapter, request.call))
        exchange.work.running = True
        await exchange.unless_left(self._runner.accept(dict(video), request, exchange.reservation, core.admission))
        await exchange.responder.json(video)

    async def page(self, core: Core, exchange: Exchange) -> None:
        await forward.accept_bodiless(core, exchange)
        call = exchange.call
        if (order := call.parameter("order") or "desc") not in ("asc", "desc"):
            raise BadRequestError(f"order takes asc or desc, not {quoted(order)}.", param="order")
        size = call.page_size(least=0, most=limits.PAGE_ITEMS)
        videos, has_more = await self._jobs(exchange).page(call.parameter("after"), size, newest_first=order == "desc")
        await exchange.responder.json(page_of(videos, has_more=has_more))

    async def poll(self, core: Core, exchange: Exchange) -> None:
        await forward.accept_bodiless(core, exchange)
        await exchange.responder.json(await self._jobs(exchange).find(exchange.call.last_segment))

    async def download(self, core: Core, exchange: Exchange) -> None:
        await forward.accept_bodiless(core, exchange)
        video = await self._jobs(exchange).find(exchange.call.path.split("/")[-2])
        if is_open(video):
            raise NotFoundError("Generation is still in-progress. Poll the job until it is completed.")
        exchange.work.running = True
        async with contextlib.aclosing(self._jobs(exchange).content(video, exchange.reservation)) as pieces:
            first = await anext(pieces)
            if output := exchange.call.attributes.output:
                exchange.reservation.add(first.size)
                mp4 = b"".join([first.data, *[piece.data async for piece in pieces]])
                exchange.reservation.release()
                await default.put_output(core, exchange, output, _MP4, mp4)
                return
            headers = {
                "content-type": _MP4,
                "content-length": str(first.size),
                "content-disposition": f'attachment; filename="{video["id"]}.mp4"',
            }
            send = exchange.responder
            await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
            await send({"type": "http.response.body", "body": first.data, "more_body": True})
            del first
            async for piece in pieces:
                await send({"type": "http.response.body", "body": piece.data, "more_body": True})
            await send({"type": "http.response.body", "body": b""})

    async def delete(self, core: Core, exchange: Exchange) -> None:
        await forward.accept_bodiless(core, exchange)
        job_id = exchange.call.last_segment
        exchange.work.running = True
        await self._jobs(exchange).delete(job_id)
        self._runner.stop(job_id)
        await exchange.responder.json({"id": job_id, "deleted": True, "object": "video.deleted"})


def _queued(fields: Fields, model: str) -> Fields:
    """Returns a new job in the engine's format. The engine's values replace these once it has the job."""
    if not isinstance(fields.get("prompt"), str) or not fields["prompt"]:
        raise BadRequestError("A video needs a prompt, as text.", param="prompt")
    texts = {name: value for name, value in fields.items() if isinstance(value, str) and value}
    return {
        "id": new_id(),
        "object": "video",
        "model": model,
        "prompt": texts["prompt"],
        "status": "queued",
        "progress": 0,
        "size": texts.get("size"),
        "seconds": texts.get("seconds", "4"),
        "quality": texts.get("quality", "default"),
        "created_at": int(time.time()),
        "media_type": _MP4,
        "stage_durations": {},
        "peak_memory_mb": 0.0,
        **dict.fromkeys(_NOT_YET_KNOWN),
    }
