"""Fetches input media from a URL or a file.

The engine would do so from any address and with no size limit, and on some routes not at all. So it gets no URL.
"""

import asyncio
import contextlib
import functools
import io
import urllib.request
from collections.abc import Awaitable
from pathlib import Path

import httpx

from omni_sm_serve.concurrency import on_disk
from omni_sm_serve.errors import BadRequestError, DeadlineError, ForbiddenError, TooLargeError
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request.guards import Guards
from omni_sm_serve.gateway.request.media import addresses
from omni_sm_serve.protocol import limits
from omni_sm_serve.settings import Settings

_REDIRECTS = 5
_TIMEOUT = httpx.Timeout(None, connect=10)  # so that a host's next address gets its turn
# Connections are pooled by address, and one that was verified for one host must not serve another.
_NO_REUSE = httpx.Limits(max_keepalive_connections=0)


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
                httpx.AsyncClient(verify=await on_disk(self._tls), timeout=_TIMEOUT, limits=_NO_REUSE) as client,
            ):
                return await self._follow(client, httpx.URL(url.strip()), name, reservation)
        except TimeoutError:
            raise DeadlineError(
                f"Fetching the URL in {name} timed out after {limits.FETCH_SECONDS:g} s.", param=name
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, OverflowError, ValueError) as error:
            raise BadRequestError(
                f"The URL in {name} cannot be fetched ({type(error).__name__}).", param=name
            ) from None

    async def from_disk(self, path: Path, name: str, reservation: ByteReservation) -> bytes:
        try:
            self._count((await on_disk(path.stat)).st_size, name, reservation)
            return await on_disk(path.read_bytes)
        except OSError as error:
            raise BadRequestError(f"The file in {name} cannot be read: {error.strerror}.", param=name) from None

    async def _follow(
        self, client: httpx.AsyncClient, url: httpx.URL, name: str, reservation: ByteReservation
    ) -> bytes:
        for _ in range(_REDIRECTS + 1):
            async with contextlib.aclosing(await self._get(client, url, name)) as response:
                if response.is_success:
                    return await self._read(response, name, reservation)
                if not response.has_redirect_location or self._redirects is False:
                    raise BadRequestError(f"The URL in {name} answered {response.status_code}.", param=name)
                url = url.join(response.headers["location"])
            if not self._redirects:
                self._guards.check_host(str(url), name)
        raise BadRequestError(f"The URL in {name} redirects more than {_REDIRECTS} times.", param=name)

    async def _get(self, client: httpx.AsyncClient, url: httpx.URL, name: str) -> httpx.Response:
        """Connects to the very address that was judged, as a second lookup of the name could give another."""
        headers = {"accept-encoding": "identity", "host": url.netloc.decode()}
        host = url.raw_host.decode()
        *others, last = await self._allowed_addresses(url, name)

        def send(address: str) -> Awaitable[httpx.Response]:
            target, tls = url.copy_with(host=address), {"sni_hostname": host}
            return client.send(client.build_request("GET", target, headers=headers, extensions=tls), stream=True)

        for address in others:
            with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await send(address)
        return await send(last)

    async def _allowed_addresses(self, url: httpx.URL, name: str) -> list[str]:
        """Returns where to connect for the URL. A listed host stays a name, and so does one that a proxy resolves."""
        if self._guards.is_listed(url.host):
            return [url.host]
        found = await addresses.resolve(url.raw_host.decode())
        if not found or not all(map(addresses.is_public, found)):  # one message, which reveals nothing of the network
            raise ForbiddenError(
                f"The host in {name} is unknown, or has no public address. A private host must be listed in "
                "SM_VLLM_ALLOWED_MEDIA_DOMAINS.",
                param=name,
            )
        has_proxy = {url.scheme, "all"} & urllib.request.getproxies().keys()
        return [url.host] if has_proxy and not urllib.request.proxy_bypass(url.host) else found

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
