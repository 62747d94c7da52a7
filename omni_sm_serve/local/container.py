"""Calls the container's /invocations. Any failure before the reply is handed over becomes a ModelError."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

import httpx

from omni_sm_serve.errors import OmniError, quoted
from omni_sm_serve.local.api_errors import ModelError
from omni_sm_serve.local.limits import ERROR_CHARACTERS


class ModelContainer:
    def __init__(self, url: str) -> None:
        self.url = _validated_url(url)
        # A bare transport adds no header, cookie or proxy. A new connection for each call survives a restart.
        self._transport = httpx.AsyncHTTPTransport(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0)
        )

    async def invoke(
        self, headers: Mapping[str, str], body: bytes, seconds: float, limit: int | None = None
    ) -> tuple[httpx.Headers, bytes]:
        """Returns the whole reply."""
        async with self._deadline(seconds), contextlib.aclosing(await self._post(headers, body)) as reply:
            content = await _read(reply, limit)
        if limit is not None and len(content) > limit:
            raise ModelError(f"The container's reply is over the payload limit of {limit:,} bytes.")
        return reply.headers, content

    async def open(self, headers: Mapping[str, str], body: bytes, seconds: float) -> httpx.Response:
        """Returns once the reply has begun. The caller closes it."""
        async with self._deadline(seconds):
            return await self._post(headers, body)

    async def _post(self, headers: Mapping[str, str], body: bytes) -> httpx.Response:
        request = httpx.Request("POST", f"{self.url}/invocations", headers=headers, content=body)
        reply = await self._transport.handle_async_request(request)
        if not reply.is_success:
            async with contextlib.aclosing(reply):
                raise ModelError.from_reply(reply.status_code, await _read(reply, 4 * ERROR_CHARACTERS))
        return reply

    @contextlib.asynccontextmanager
    async def _deadline(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise ModelError(f"The invocation timed out: the container did not answer in {seconds:g} s.") from None
        except httpx.TransportError as error:
            raise ModelError(f"The container at {self.url} gave no complete reply: {error!r}") from None


async def _read(reply: httpx.Response, limit: int | None) -> bytes:
    """Reads the body, and stops at the first chunk that passes the limit."""
    content = bytearray()
    async for chunk in reply.aiter_raw():
        content += chunk
        if limit is not None and len(content) > limit:
            break
    return bytes(content)


def _validated_url(url: str) -> str:
    with contextlib.suppress(httpx.InvalidURL):
        parts = httpx.URL(url)
        if parts.scheme in ("http", "https") and parts.host and parts.raw_path == b"/" and (parts.port or 0) < 2**16:
            return str(parts.copy_with(fragment=None)).rstrip("/")
    raise OmniError(f"The container's URL must look like http://127.0.0.1:8080, with no path; got {quoted(url)}.")
