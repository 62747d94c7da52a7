"""Patches the API process to report a video job's progress, detect a stalled stage, and fix the voice errors."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import AsyncGenerator
from types import SimpleNamespace
from typing import Any

from starlette.exceptions import HTTPException
from vllm_omni.entrypoints.async_omni import AsyncOmni

from omni_sm_serve.plugin_api import STALL_SETTING
from omni_sm_serve.plugins.diffusion import status_files
from omni_sm_serve.settings import stall_timeout

_JOB_PREFIX = "video_gen_"
_PROGRESS_SECONDS = 0.25


def patch() -> None:
    generate, check_health, timeout = AsyncOmni.generate, AsyncOmni.check_health, stall_timeout()

    @functools.wraps(generate)
    def with_progress(*arguments: Any, **options: Any) -> Any:
        outputs, request_id = generate(*arguments, **options), options.get("request_id") or ""
        return _with_progress(outputs, request_id) if request_id.startswith(_JOB_PREFIX) else outputs

    @functools.wraps(check_health)
    async def with_stall_check(client: Any) -> None:
        await check_health(client)
        if timeout and (seconds := status_files.longest_stall()) > timeout:
            raise HTTPException(503, f"A render hangs: it has made no step for {seconds:.0f} s ({STALL_SETTING}).")

    AsyncOmni.generate = with_progress
    AsyncOmni.check_health = with_stall_check
    _fix_voice_errors()


async def _with_progress(outputs: AsyncGenerator[Any], job: str) -> AsyncGenerator[Any]:
    reporting = asyncio.create_task(_report_progress(job))
    try:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                yield output
    finally:
        reporting.cancel()


async def _report_progress(job: str) -> None:
    from vllm_omni.entrypoints.openai.stores import VIDEO_STORE

    shown = 0
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        if (percent := max((status.percent for status in status_files.statuses(job)), default=0)) > shown:
            await VIDEO_STORE.update_fields(job, {"progress": (shown := percent)})


def _fix_voice_errors() -> None:
    """Keeps the voice routes' refusals from becoming 500s. 0.28 builds them with an object that diffusion lacks."""
    server: Any = sys.modules.get("vllm_omni.entrypoints.openai.api_server")
    if base := getattr(server, "base", None):
        stand_in = SimpleNamespace(create_error_response=server.create_error_response)
        server.base = lambda request: base(request) or stand_in
