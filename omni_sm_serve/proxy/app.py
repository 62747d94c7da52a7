"""Implements the proxy as an ASGI app."""

import asyncio
import contextlib
import os
import re
import secrets
from collections.abc import AsyncIterator
from importlib.resources import files
from urllib.parse import quote

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from omni_sm_serve.aws import AsyncClient, AsyncStream, Client, Reply, sdk
from omni_sm_serve.concurrency import offload
from omni_sm_serve.errors import ForbiddenError, InvocationError, OmniError, UnauthorizedError, quoted
from omni_sm_serve.logs import log
from omni_sm_serve.protocol.attributes import HEADER
from omni_sm_serve.proxy import sockets, translation
from omni_sm_serve.proxy.calls import Calls

_UPSTREAM_PAGE = "/playground/upstream.json"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src blob: data:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# These headers keep a browser from running the container's reply as a page of the proxy's origin.
_REPLY_HEADERS = {"content-security-policy": "sandbox", "x-content-type-options": "nosniff"}
# Any port is allowed, as ssh may forward another. Other host names are refused, which prevents DNS rebinding.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class Upstream(msgspec.Struct, frozen=True):
    """Describes the target, for the playground to show and to write into its code."""

    target: str
    is_async: bool = False
    s3_input: str | None = None
    region: str | None = None
    component: str | None = None
    tenant: str | None = None
    has_api_key: bool = False

    def as_json(self) -> bytes:
        """Adds the region and the address that boto3 finds here, as the shown code may run in another shell."""
        fields = msgspec.structs.asdict(self)
        if "://" not in self.target:
            fields["region"] = sdk.open_session(self.region).region_name
            fields["endpoint_url"] = os.getenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME") or os.getenv("AWS_ENDPOINT_URL")
        return msgspec.json.encode(fields)


class Proxy:
    """Serves the playground's files, and relays every other request, and every WebSocket, to the target."""

    def __init__(self, client: Client, upstream: Upstream, key: str | None) -> None:
        """Takes the `key` that callers must send, as any program on this machine could otherwise use the target."""
        self._key = key
        self._client = AsyncClient.from_client(client)
        self._upstream = upstream
        self._pages = _pages(upstream)
        self._calls = Calls()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await self._serve_socket(WebSocket(scope, receive, send))
        else:
            with contextlib.suppress(ClientDisconnect):
                await self._serve_http(HttpRequest(scope, receive), send)

    def playground_at(self, url: str) -> str:
        """Returns the playground's address. A browser sends no fragment, so the key stays out of logs and referrers."""
        return f"{url}/#key={quote(self._key, safe='')}" if self._key else f"{url}/"

    async def _serve_http(self, call: HttpRequest, send: Send) -> None:
        path = call.scope["path"]
        page = self._pages.get(path) if call.method in ("GET", "HEAD") else None
        async with contextlib.AsyncExitStack() as stack:
            try:
                _check_origin(call.headers, is_page=path == "/" and page is not None)
                if page is None or path == _UPSTREAM_PAGE:
                    self._check_key(call.headers)
                response = page or await stack.enter_async_context(
                    self._calls.response(call, body := await call.body(), self._relay(call, body))
                )
            except OmniError as error:
                response = translation.error_response(error)
            try:
                await response(call.scope, call.receive, send)
            except InvocationError as error:  # the caller sees the failure as a truncated reply
                log.warning("A reply broke off. %s", error)

    async def _serve_socket(self, caller: WebSocket) -> None:
        try:
            _check_origin(caller.headers, is_page=False)
            self._check_key(caller.headers)
            if self._upstream.is_async:
                await sockets.refuse(caller, "The proxy runs with --mode async, and an async endpoint has no sockets.")
            else:
                await sockets.relay(caller, self._client)
        except OmniError as error:
            await sockets.deny(caller, error)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = self._key and secrets.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        if self._key and not (scheme.lower() == "bearer" and is_right):
            raise UnauthorizedError(
                "The proxy needs the key that it printed at start, as OPENAI_API_KEY or in the playground's address."
            )

    @contextlib.asynccontextmanager
    async def _relay(self, call: HttpRequest, body: bytes) -> AsyncIterator[Response]:
        request = await offload(len(body), translation.invocation_of, call, body, not self._upstream.is_async)
        if self._upstream.is_async:
            waiting = self._client.send_async(request, s3_input=self._upstream.s3_input)
            # SageMaker cannot withdraw the request, and only the wait for its outcome deletes the upload.
            yield _whole(await (asyncio.shield(waiting) if self._upstream.s3_input else waiting))
        elif await offload(len(body), translation.needs_stream, request):
            async with self._client.open_stream(request) as stream:
                chunks = _whole_events(stream) if stream.content_type.startswith("text/event-stream") else stream
                yield StreamingResponse(chunks, headers=_headers(stream))
        else:
            yield _whole(await self._client.send(request))


def new_key() -> str:
    return f"sk-{secrets.token_hex(16)}"


def _whole(reply: Reply) -> Response:
    return Response(reply.body, headers=_headers(reply))


async def _whole_events(stream: AsyncStream) -> AsyncIterator[bytes]:
    """Yields only whole events, so that an error event can follow them.

    OpenAI's clients raise that event with its message.
    """
    begun = bytearray()
    try:
        async for chunk in stream:
            begun += chunk
            if (end := begun.rfind(b"\n\n", max(0, len(begun) - len(chunk) - 1))) >= 0:
                yield bytes(begun[: end + 2])
                del begun[: end + 2]
        yield bytes(begun)
    except InvocationError as error:
        yield b"data: %s\n\n" % translation.error_of(error)[1]


def _headers(reply: Reply | AsyncStream) -> dict[str, str]:
    given = {"content-type": reply.content_type, HEADER.decode(): reply.custom_attributes}
    return _REPLY_HEADERS | {name: value for name, value in given.items() if value}


def _pages(upstream: Upstream) -> dict[str, Response]:
    headers = _REPLY_HEADERS | {"content-security-policy": _PAGE_POLICY, "cache-control": "no-store"}
    pages = {
        f"/playground/{file.name}": Response(file.read_bytes(), 200, headers, _TYPES[file.name.rpartition(".")[2]])
        for file in (files(__package__) / "playground").iterdir()
    }
    pages[_UPSTREAM_PAGE] = Response(upstream.as_json(), 200, headers, "application/json")
    return pages | {"/": pages["/playground/index.html"]}


def _check_origin(headers: Headers, *, is_page: bool) -> None:
    """Raises if the request comes from another web page, as the proxy uses the user's AWS credentials."""
    host = headers.get("host", "")
    if not _OWN_HOST.fullmatch(host):
        raise ForbiddenError(f"The proxy answers only as 127.0.0.1 or localhost, and not as {quoted(host)}.")
    # A browser sends no Origin for an image or a link. A link to the page calls nothing that generates.
    is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_page
    if is_foreign or any(origin != f"http://{host}" for origin in headers.getlist("origin")):
        raise ForbiddenError("The proxy refuses requests from other web pages, as it uses your AWS credentials.")
