"""Keeping the work on large bodies and on files off the event loop, so that /ping is answered meanwhile."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from omni_sm_serve.protocol.limits import KIB

P = ParamSpec("P")
T = TypeVar("T")

SMALL = 32 * KIB
# One thread: more would gain nothing under the GIL, and each would make the loop wait longer for it.
_WORKER = ThreadPoolExecutor(1, "omni-sm-body")
# Their own, so that a stalled mount holds up only the requests that need it.
_DISK_WORKERS = ThreadPoolExecutor(4, "omni-sm-disk")


async def offload(size: int, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    if size <= SMALL:
        return function(*args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(_WORKER, lambda: function(*args, **kwargs))


async def on_disk(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await asyncio.get_running_loop().run_in_executor(_DISK_WORKERS, lambda: function(*args, **kwargs))
