"""Relays ASGI calls to an engine at a URL. Both directions stream, each at the pace of its reader."""

import asyncio
from collections.abc import AsyncIterator
from typing import Self

import aiohttp
from aiohttp.connector import Connection
from starlette.types import Message, Receive, Scope, Send
from yarl import URL

from omni_sm_serve.concurrency import Interruptible
from omni_sm_serve.engine.headers import end_to_end, target_of
from omni_sm_serve.engine.socket_relay import relay_socket
from omni_sm_serve.errors import BadGatewayError, CallerLeftError

_ENGINE_KEEP_ALIVE_SECONDS = 5.0  # its default
_CONNECT_SECONDS = 30.0


class _Response(aiohttp.ClientResponse):
    async def start(self, connection: Connection) -> Self:
        """Retires the connection after an error: the engine may be about to drop it, and does not say so."""
        protocol = connection.protocol
        await super().start(connection)
        if self.status >= 400 and protocol is not None:
            protocol.force_close()
            if self.connection is None:  # the reply was whole, so it is back in the pool already
                protocol.close()
        return self


class Relay:
    def __init__(self, url: str, engine_keep_alive: float = _ENGINE_KEEP_ALIVE_SECONDS) -> None:
        self._url = url
        # A connection that is used again must be well short of the age at which the engine closes it.
        self._idle_seconds = 0.4 * engine_keep_alive
        self._session: aiohttp.ClientSession | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await _RelayedRequest(receive, send).run(self._session or self._open(), self._url, scope)
        elif scope["type"] == "websocket":
            await relay_socket(self._url, scope, receive, send)
        else:
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            if self._session:
                await self._session.close()
            await send({"type": "lifespan.shutdown.complete"})

    def _open(self) -> aiohttp.ClientSession:
        # aiohttp sends a request again only if its method is idempotent, so never a generation.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=self._idle_seconds),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            response_class=_Response,
            max_field_size=2**16,
        )
        return self._session


class _RelayedRequest(Interruptible):
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._watcher: asyncio.Task[None] | None = None

    async def run(self, session: aiohttp.ClientSession, base: str, scope: Scope) -> None:
        first = await self._receive()
        if first["type"] != "http.request":
            return
        # Unless told otherwise, aiohttp would ask for a compression that the caller has not.
        headers = {"accept-encoding": "identity"}
        headers |= {name.decode(): value.decode(errors="replace") for name, value in end_to_end(scope["headers"])}
        try:
            with self:
                if not first.get("more_body"):
                    self._watcher = self.watch(self._receive)
                async with session.request(
                    scope["method"],
                    URL(base + target_of(scope), encoded=True),
                    headers=headers,
                    data=self._upload(first) if first.get("more_body") else first.get("body") or None,
                    allow_redirects=False,
                ) as response:
                    await self._download(response)
        except CallerLeftError:
            pass  # leaving the block has closed the connection, which tells the engine
        except aiohttp.ClientConnectorError as error:
            raise BadGatewayError(f"The engine cannot be reached ({error.os_error}).") from error
        except (aiohttp.ClientError, OSError) as error:
            raise BadGatewayError(
                f"The engine dropped the connection ({type(error).__name__}). The request was not sent again."
            ) from error
        finally:
            if self._watcher:
                self._watcher.cancel()
                self._watcher = None  # its traceback holds this object, and that cycle would hold the body

    async def _upload(self, message: Message) -> AsyncIterator[bytes]:
        yield message["body"]
        while message.get("more_body"):
            await asyncio.sleep(0)  # loopback may take a whole large body without ever making us wait
            message = await self._receive()
            if message["type"] != "http.request":
                raise ConnectionAbortedError
            if not message.get("more_body"):
                self._watcher = self.watch(self._receive)
            yield message.get("body", b"")

    async def _download(self, response: aiohttp.ClientResponse) -> None:
        headers = end_to_end([(name.lower(), value) for name, value in response.raw_headers])
        await self._send({"type": "http.response.start", "status": response.status, "headers": headers})
        more = True
        while more:
            chunk = await response.content.readany()
            more = not response.content.at_eof()
            await self._send({"type": "http.response.body", "body": chunk, "more_body": more})
