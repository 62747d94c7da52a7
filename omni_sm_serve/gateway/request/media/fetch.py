"""Fetches input media from a URL or a file.

The engine would do so with no size limit, and on some routes not at all.
"""

import asyncio
import functools
import io
from pathlib import Path

import httpx

from omni_sm_serve.concurrency import on_disk
from omni_sm_serve.errors import BadRequestError, DeadlineError, TooLargeError
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request.guards import Guards
from omni_sm_serve.protocol import limits
from omni_sm_serve.settings import Settings

_REDIRECTS = 5


class Fetcher:
    """Fetches media within the request's size limit. Its errors never quote a URL, which may hold a signature."""

    def __init__(self, settings: Settings, guards: Guards) -> None:
        self._limit = settings.max_body_bytes
        self._redirects = settings.media_redirects
        self._guards = guards
        self._tls = functools.cache(httpx.create_ssl_context)

    async def from_url(self, url: str, name: str, reservation: ByteReservation) -> bytes:
        try:
            async with (
                asyncio.timeout(limits.FETCH_SECONDS),
                httpx.AsyncClient(verify=await on_disk(self._tls), timeout=None) as client,
            ):
                return await self._follow(client, url.strip(), name, reservation)
        except TimeoutError:
            raise DeadlineError(
                f"Fetching the URL in {name} timed out after {limits.FETCH_SECONDS:g} s.", param=name
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, OverflowError, UnicodeError) as error:
            raise BadRequestError(
                f"The URL in {name} cannot be fetched ({type(error).__name__}).", param=name
            ) from None

    async def from_disk(self, path: Path, name: str, reservation: ByteReservation) -> bytes:
        try:
            self._count((await on_disk(path.stat)).st_size, name, reservation)
            return await on_disk(path.read_bytes)
        except OSError as error:
            raise BadRequestError(f"The file in {name} cannot be read: {error.strerror}.", param=name) from None

    async def _follow(self, client: httpx.AsyncClient, url: str, name: str, reservation: ByteReservation) -> bytes:
        for _ in range(_REDIRECTS + 1):
            async with client.stream("GET", url, headers={"accept-encoding": "identity"}) as response:
                if response.is_success:
                    return await self._read(response, name, reservation)
                if response.next_request is None or self._redirects is False:
                    raise BadRequestError(f"The URL in {name} answered {response.status_code}.", param=name)
                url = str(response.next_request.url)
            if not self._redirects:
                self._guards.check_host(url, name)
        raise BadRequestError(f"The URL in {name} redirects more than {_REDIRECTS} times.", param=name)

    async def _read(self, response: httpx.Response, name: str, reservation: ByteReservation) -> bytes:
        data = io.BytesIO()
        async for piece in response.aiter_bytes():
            self._count(len(piece), name, reservation)
            data.write(piece)
        return data.getvalue()

    def _count(self, size: int, name: str, reservation: ByteReservation) -> None:
        if reservation.size + size > self._limit:
            raise TooLargeError(f"With the file in {name}, the request is larger than OMNI_SM_MAX_BODY_MB.", param=name)
        reservation.add(size)
