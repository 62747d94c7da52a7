"""Calls a container directly, as SageMaker would."""

import contextlib
import socket
import ssl
from collections.abc import Iterator
from functools import partial
from typing import Any

import httpx
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from omni_sm_serve.aws.runtime import transport
from omni_sm_serve.aws.runtime.cancellation import on_cancel
from omni_sm_serve.aws.runtime.transport import Reply, Request, Socket, Stream
from omni_sm_serve.errors import InvocationError, UndeliveredError, quoted
from omni_sm_serve.protocol.attributes import HEADER

_PACED_FRAMES = 16


class Container:
    """Sends requests to a container's /invocations, and opens WebSockets to it."""

    def __init__(self, url: str, timeout: float, api_key: str | None) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        # The system would take a larger port modulo 65,536.
        if address.scheme not in ("http", "https") or not address.host or address.query or (address.port or 0) >= 2**16:
            raise InvocationError(f"{quoted(url)} is not a container's URL, such as http://127.0.0.1:8080.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InvocationError("The API key must be printable ASCII.")
        self._url = str(address).rstrip("/").removesuffix("/invocations")
        self._timeout = timeout
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._tls = ssl.create_default_context() if address.scheme == "https" else None

    def send(self, request: Request) -> Reply:
        with self.open_stream(request) as stream:
            return Reply(stream.content_type, b"".join(stream), stream.custom_attributes)

    @contextlib.contextmanager
    def open_stream(self, request: Request) -> Iterator[Stream]:
        headers = {**self._headers, "Content-Type": request.content_type, HEADER.decode(): request.custom_attributes}
        timeout = httpx.Timeout(self._timeout, connect=transport.CONNECT_SECONDS)
        with contextlib.ExitStack() as stack:
            # Each call connects anew: a kept connection can go stale, and HTTPX's pool is slow under many threads.
            client = stack.enter_context(httpx.Client(timeout=timeout, verify=self._tls or False, trust_env=False))
            with self._errors():
                url, extensions = f"{self._url}/invocations", {"trace": partial(_shut_down_on_cancel, stack)}
                call = client.stream("POST", url, headers=headers, content=request.body, extensions=extensions)
                response = stack.enter_context(call)
                if not response.is_success:
                    raise transport.status_error(response.status_code, response.read())
            yield Stream(
                response.headers.get("Content-Type", ""),
                self._chunks(response),
                response.headers.get(HEADER.decode(), ""),
            )

    @contextlib.contextmanager
    def connect(self, route: str, *, paced: bool) -> Iterator[Socket]:
        url = f"ws{self._url.removeprefix('http')}/{route.lstrip('/')}"
        with contextlib.ExitStack() as stack:
            try:
                opening = connect(
                    url,
                    ssl=self._tls,
                    additional_headers=self._headers,
                    proxy=None,
                    open_timeout=min(self._timeout, transport.CONNECT_SECONDS),
                    max_size=None,
                    max_queue=_PACED_FRAMES if paced else None,
                )
                connection = stack.enter_context(opening)
            except (OSError, WebSocketException) as error:
                raise InvocationError(f"Could not open {url}: {error}") from error
            opened = _WebSocket(connection, self._timeout)
            stack.enter_context(on_cancel(opened.close))
            yield opened

    def _chunks(self, response: httpx.Response) -> Iterator[bytes]:
        with self._errors():
            yield from response.iter_bytes()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise UndeliveredError(f"Could not connect to {self._url}: {error}") from error
        except httpx.TimeoutException as error:
            raise transport.timeout_error(self._timeout) from error
        except httpx.RequestError as error:
            raise InvocationError(f"The reply from {self._url} broke off: {error}") from error


def _shut_down_on_cancel(stack: contextlib.ExitStack, event: str, details: dict[str, Any]) -> None:
    """Takes the socket from HTTPX's trace of a call, so that the wait for a reply's head can be stopped too."""
    if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
        stack.enter_context(on_cancel(partial(_shut_down, details["return_value"].get_extra_info("socket"))))


def _shut_down(connection: socket.socket) -> None:
    """Wakes the thread that waits on the socket, which closing it would not."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _WebSocket:
    close_reason = ""

    def __init__(self, connection: ClientConnection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout

    def send(self, frame: str | bytes) -> None:
        with contextlib.suppress(ConnectionClosed):
            self._connection.send(frame)

    def receive(self) -> str | bytes | None:
        try:
            return self._connection.recv(self._timeout)
        except TimeoutError:
            raise transport.timeout_error(self._timeout) from None
        except ConnectionClosed as closed:
            if closed.rcvd is None:
                raise transport.closed_error(None, "the container dropped the connection.") from closed
            self.close_reason = closed.rcvd.reason
            if closed.rcvd.code == 1000:
                return None
            raise transport.closed_error(int(closed.rcvd.code), closed.rcvd.reason) from None

    def close(self, code: int = 1000, reason: str = "") -> None:
        self._connection.close(code, reason)
