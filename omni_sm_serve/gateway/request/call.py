"""Defines a request at each step from the caller to the engine: `Call`, `CheckedRequest` and `EngineRequest`."""

import dataclasses
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote

import msgspec
from msgspec.structs import replace
from starlette.types import Scope

from omni_sm_serve import hooks
from omni_sm_serve.errors import BadRequestError, ForbiddenError, quoted
from omni_sm_serve.gateway.lora.select import ADAPTER_HEADER, SelectedAdapter
from omni_sm_serve.gateway.usage.counts import Usage
from omni_sm_serve.protocol import attributes as custom
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.routes import ADAPTER, ADAPTERS, Route, RouteTable, canonical
from omni_sm_serve.protocol.values import Chunk, Fields

UNROUTED = Route("unknown")
_NO_ATTRIBUTES = custom.Attributes()
_OF_HANDSHAKE = re.compile(rb"upgrade$|connection$|sec-websocket-")


@lru_cache(maxsize=256)
def _split_target(target: str) -> tuple[str, bytes]:
    path, _, query = target.partition("?")
    return canonical(unquote(path)), quote(query, safe="=&%+").encode()


class Call(msgspec.Struct, frozen=True):
    """Holds a request's method, path and headers, without its body. It is immutable: each step returns a new one."""

    path: str
    method: str = "POST"
    query: bytes = b""
    # Each name has one value, so the value that is checked is the value that is forwarded.
    headers: dict[bytes, bytes] = msgspec.field(default_factory=dict)
    route: Route = UNROUTED
    attributes: custom.Attributes = _NO_ATTRIBUTES
    # Whether it is one line of a JSON Lines body.
    is_record: bool = False

    @classmethod
    def from_scope(cls, scope: Scope) -> Self:
        path = canonical(scope["path"].removeprefix(scope.get("root_path", "")))
        return cls(path, scope.get("method", "GET"), scope.get("query_string", b""), dict(scope["headers"]))

    @property
    def needs_key(self) -> bool:
        return not self.route.monitoring and self.method != "OPTIONS"

    @property
    def is_work(self) -> bool:
        """Says whether it has the model make something while the caller waits, unlike a poll or a job's submission."""
        return self.method == "POST" and (self.route.renders or self.route.decodes or self.route.any_body)

    @property
    def tenant(self) -> str | None:
        return self.attributes.tenant

    @property
    def adapter_header(self) -> str | None:
        return self.header(ADAPTER_HEADER)

    @property
    def last_segment(self) -> str:
        return self.path.rpartition("/")[2]

    def header(self, name: bytes) -> str | None:
        return self.headers.get(name, b"").decode(errors="replace").strip() or None

    def parameter(self, name: str) -> str | None:
        return dict(parse_qsl(self.query.decode(errors="replace"))).get(name)

    def page_size(self, *, least: int, most: int) -> int:
        """Returns the query's `limit`, or the default. Raises if it is out of range."""
        text = self.parameter("limit") or str(limits.PAGE_ITEMS)
        if not (re.fullmatch(r"[0-9]{1,9}", text) and least <= int(text) <= most):
            raise BadRequestError(f"limit takes {least} to {most}, not {quoted(text)}.", param="limit")
        return int(text)

    def with_route(self, route: Route) -> Self:
        return replace(self, route=route)

    def posting_to(self, route: Route) -> Self:
        """Returns a call that the gateway makes on this one's behalf, without the headers of a socket's handshake."""
        headers = {name: value for name, value in self.headers.items() if not _OF_HANDSHAKE.match(name)}
        return replace(self.changed(output=None), path=route.path, method="POST", route=route, headers=headers)

    def with_attributes(self) -> Self:
        header = self.header(custom.HEADER)
        if header is None:
            return self
        return replace(self, attributes=custom.parse_attributes(header))

    def with_tenant_of_query(self) -> Self:
        """Returns the call with the tenant that its query names, as a socket has no custom attributes."""
        pairs = parse_qsl(self.query.decode(errors="replace"), keep_blank_values=True) if self.query else ()
        named = [value for name, value in pairs if name.lower() == "tenant"]
        return self.changed(tenant=custom.one_tenant(self.tenant, *named)) if named else self

    def changed(self, **attributes: Any) -> Self:
        return replace(self, attributes=dataclasses.replace(self.attributes, **attributes))

    def redirected(self, target: str, table: RouteTable) -> Self:
        """Returns the call that `route=TARGET` on /invocations stands for."""
        path, query = _split_target(target)
        route = table.find(path)
        if route in (ADAPTERS, ADAPTER):
            raise ForbiddenError("/adapters is for SageMaker itself. Add an adapter as an inference component.")
        return replace(self, path=path, query=query or self.query, route=route, method=self._method_for(route))

    def _method_for(self, route: Route) -> str:
        if not self.attributes.method:
            return "POST" if "POST" in route.methods else "GET"
        method = self.attributes.method.upper()
        if method not in ("GET", "POST", "DELETE"):
            raise BadRequestError(f"method= takes GET, POST or DELETE, not {quoted(method)}.", param="method")
        return method


@dataclass(frozen=True)
class Events:
    """Describes a stream that the caller wants and the engine lacks, so the gateway builds it from the reply."""

    audio_format: str | None = None
    with_usage: bool = False


@dataclass(slots=True)
class CheckedRequest:
    """Holds a request that has passed every check, and has yet to be written for the engine."""

    call: Call
    fields: Fields
    selected: SelectedAdapter | None
    events: Events | None = None
    is_stream: bool = False
    # The values that the gateway has chosen or rounded, which the reply states.
    changes: dict[str, str] = dataclasses.field(default_factory=dict)
    # The original body, if it goes to the engine unparsed.
    unread: bytes | None = None
    # Where what it uses is counted.
    usage: Usage = dataclasses.field(default_factory=Usage)

    @property
    def for_hooks(self) -> hooks.Request:
        adapter = self.selected.adapter.name if self.selected else None
        return hooks.Request(self.call.route.path, self.call.tenant, self.fields, adapter)


@dataclass(slots=True)
class EngineRequest:
    """Holds a request that is encoded and ready to be sent to the engine."""

    call: Call
    body: list[Chunk]
    # These override the caller's headers.
    headers: dict[bytes, bytes]
    selected: SelectedAdapter | None = None
    batch_key: object = None
    events: Events | None = None
    # Whether the image is known to have the size that the reply will state.
    size_is_certain: bool = False
    # The width and height to compare its image with, or 0 for one that needs no comparing.
    sides_asked: tuple[float, float] = (0, 0)
    # The rate of the audio that it will get, if that is known.
    sample_rate: int | None = None
    # What counts as used once the engine has taken it.
    planned: dict[str, float] = dataclasses.field(default_factory=dict)
    # Whether the gateway has asked for a stream's usage, which the caller has not.
    hides_usage: bool = False
    # What `after` is told of it, if there is such a hook.
    for_hooks: hooks.Request | None = None

    @classmethod
    def bodiless(cls, call: Call) -> Self:
        return cls(call, [], {})
