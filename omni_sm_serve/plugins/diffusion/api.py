"""Patches the API process to report a video job's progress, detect a stalled stage, and fix the voice errors."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from types import SimpleNamespace
from typing import Any

from starlette.exceptions import HTTPException

from omni_sm_serve.plugin_api import STALL_SETTING
from omni_sm_serve.plugins.diffusion import status_files
from omni_sm_serve.settings import stall_timeout

_JOB_PREFIX = "video_gen_"
_PROGRESS_SECONDS = 0.25
_STALL_SECONDS = stall_timeout()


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


async def _with_progress(outputs: AsyncGenerator[Any], job: str) -> AsyncGenerator[Any]:
    reporting = asyncio.create_task(_update_job(job))
    try:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield output
    finally:
        reporting.cancel()


async def _update_job(job: str) -> None:
    from vllm_omni.entrypoints.openai.stores import VIDEO_STORE

    shown = 0
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        if (percent := max((status.percent for status in status_files.statuses(job)), default=0)) > shown:
            await VIDEO_STORE.update_fields(job, {"progress": (shown := percent)})
