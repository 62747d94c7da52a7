"""Patches the API process to watch video jobs, detect a stalled stage, fix the voice errors and seed a chat's image."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from types import SimpleNamespace
from typing import Any

from starlette.exceptions import HTTPException
from vllm_omni.errors import OmniClientError
from vllm_omni.inputs.data import OmniDiffusionSamplingParams

from omni_sm_serve.plugin_api import JOB_SETTING, STALL_SETTING
from omni_sm_serve.plugins.diffusion import status_files
from omni_sm_serve.settings import render_timeouts

_JOB_PREFIX = "video_gen_"
_PROGRESS_SECONDS = 0.25
_STALL_SECONDS, _JOB_SECONDS = render_timeouts()


def report_progress(generate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    outputs, request_id = generate(*arguments, **options), options.get("request_id") or ""
    return _with_progress(outputs, request_id) if request_id.startswith(_JOB_PREFIX) else outputs


async def check_for_stalls(check_health: Callable[..., Any], client: Any) -> None:
    await check_health(client)
    if _STALL_SECONDS and (seconds := status_files.longest_stall()) > _STALL_SECONDS:
        raise HTTPException(503, f"A render hangs: it has made no step for {seconds:.0f} s ({STALL_SETTING}).")


def find_error_builder(find: Callable[..., Any], request: Any) -> Any:
    from vllm_omni.entrypoints.openai.api_server import create_error_response

    return find(request) or SimpleNamespace(create_error_response=create_error_response)


def seed_diffusion_stages(build: Callable[..., list[Any]], chat: Any, request: Any) -> list[Any]:
    stages = build(chat, request)
    for settings in stages:
        if request.seed is not None and isinstance(settings, OmniDiffusionSamplingParams):
            settings.seed = request.seed
    return stages


async def _with_progress(outputs: AsyncGenerator[Any], job: str) -> AsyncGenerator[Any]:
    """Yields a job's outputs once it has ended, and fails it if it renders for too long."""
    try:
        async with asyncio.timeout(None) as deadline, contextlib.aclosing(outputs):
            watching = asyncio.create_task(_watch_job(job, deadline))
            try:
                results = [output async for output in outputs]
            finally:
                watching.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        message = f"The video was not done after {_JOB_SECONDS:g} s ({JOB_SETTING}). Ask for less."
        raise OmniClientError(message, status_code=504) from None
    for output in results:
        yield output


async def _watch_job(job: str, deadline: asyncio.Timeout) -> None:
    """Copies the render's progress into the job, and starts the job and its deadline when it leaves the queue.

    From 0.30 the engine would start the job at a first output, which `_with_progress` holds back.
    """
    from vllm_omni.entrypoints.openai.protocol.videos import VideoGenerationStatus
    from vllm_omni.entrypoints.openai.stores import VIDEO_STORE

    shown = 0
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        percents = [status.percent for status in status_files.statuses(job)]
        if percents and deadline.when() is None:
            deadline.reschedule(asyncio.get_running_loop().time() + _JOB_SECONDS)
            await VIDEO_STORE.update_fields(job, {"status": VideoGenerationStatus.IN_PROGRESS})
        if max(percents, default=0) > shown:
            await VIDEO_STORE.update_fields(job, {"progress": (shown := max(percents))})
