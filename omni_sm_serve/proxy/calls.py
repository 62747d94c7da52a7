"""Ends a call when its caller leaves, unless the caller's SDK comes back for it.

OpenAI's SDKs hang up after their own time-out and send the request again, which would generate a second time. They
send no id, but they number their attempts.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from omni_sm_serve.protocol.attributes import HEADER

# A retry gets this long to arrive, on top of the SDK's pause. That pause doubles with each attempt.
SLACK_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 8.0
_HEAD_START_SECONDS = 2.0  # the SDK starts its clock before we do, and may round its time-out
_ATTEMPT = "x-stainless-retry-count"
_TIME_OUTS = ("x-stainless-read-timeout", "x-stainless-timeout")  # Python's, and that of the other languages
_OF_THE_CALLER = ("authorization", "openai-organization", "openai-project", "user-agent", HEADER.decode())


class _Call:
    """Opens a response in a task of its own, so that it can outlive the connection that asked for it."""

    def __init__(self, opening: AbstractAsyncContextManager[Response]) -> None:
        self._stack = contextlib.AsyncExitStack()
        self.response = asyncio.create_task(self._stack.enter_async_context(opening))

    async def end(self) -> None:
        self.response.cancel()
        await asyncio.gather(self.response, return_exceptions=True)
        await self._stack.aclose()


@dataclass(eq=False)
class _Orphan:
    call: _Call
    identity: object
    attempt: float
    adopted: asyncio.Event = field(default_factory=asyncio.Event)


class Calls:
    """Runs the calls to the target. Each has one caller at a time, so two that are made on purpose are never joined."""

    def __init__(self) -> None:
        self._orphans: list[_Orphan] = []

    @contextlib.asynccontextmanager
    async def response(
        self, caller: HttpRequest, body: bytes, opening: AbstractAsyncContextManager[Response]
    ) -> AsyncIterator[Response]:
        """Yields the response of `opening` or, for a retry, that of the attempt before it.

        Raises ClientDisconnect if the caller leaves first. The body must have been read.
        """
        began, attempt = time.monotonic(), _number(caller.headers, _ATTEMPT)
        call = self._adopt(caller, body, attempt) or _Call(opening)
        async with contextlib.AsyncExitStack() as ownership:
            ownership.push_async_callback(call.end)
            if await _stays_for(caller, call):
                yield call.response.result()
                return
            if attempt is not None and caller.method == "POST" and _has_timed_out(caller.headers, began):
                orphan = _Orphan(call, _identity(caller, body), attempt)
                if await self._is_adopted(orphan):
                    ownership.pop_all()
            raise ClientDisconnect

    def _adopt(self, caller: HttpRequest, body: bytes, attempt: float | None) -> _Call | None:
        earlier = [orphan for orphan in self._orphans if orphan.attempt + 1 == attempt]
        identity = _identity(caller, body) if earlier else None
        for orphan in earlier:
            if orphan.identity == identity and not orphan.adopted.is_set():
                orphan.adopted.set()
                return orphan.call
        return None

    async def _is_adopted(self, orphan: _Orphan) -> bool:
        pause = min(_FIRST_PAUSE * 2 ** min(orphan.attempt, 10), _LONGEST_PAUSE)
        self._orphans.append(orphan)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(orphan.adopted.wait(), pause + SLACK_SECONDS)
        finally:
            self._orphans.remove(orphan)
        return orphan.adopted.is_set()


async def _stays_for(caller: HttpRequest, call: _Call) -> bool:
    """Waits until the response can begin or the caller has left, and returns whether the caller is still there."""
    leaving = asyncio.ensure_future(caller.receive())
    try:
        await asyncio.wait([leaving, call.response], return_when=asyncio.FIRST_COMPLETED)
        return not leaving.done()
    finally:
        leaving.cancel()


def _has_timed_out(headers: Headers, began: float) -> bool:
    """Returns whether the SDK's time-out may have passed. A caller who leaves earlier has cancelled, and is gone."""
    seconds = max(_number(headers, name) or 0 for name in _TIME_OUTS)
    return time.monotonic() - began >= seconds - _HEAD_START_SECONDS


def _identity(caller: HttpRequest, body: bytes) -> object:
    """Returns what a request and its retry have in common. A form gets a new boundary each time."""
    media_type, options = parse_options_header(caller.headers.get("content-type"))
    parts = body.split(boundary) if (boundary := options.get(b"boundary")) else [body]
    headers = [caller.headers.getlist(name) for name in _OF_THE_CALLER]
    return caller.method, caller.scope["path"], caller.scope["query_string"], headers, media_type, parts


def _number(headers: Headers, name: str) -> float | None:
    text = headers.get(name, "")
    return float(text) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) else None
