"""One HTTP request on its way through the gateway, and where it is going."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self
from urllib.parse import quote, unquote

from starlette.types import Scope

from omni_sm_serve.errors import BadRequestError, ForbiddenError, quoted
from omni_sm_serve.gateway.request.selection import ADAPTER_HEADER, Choice
from omni_sm_serve.protocol import attributes as custom
from omni_sm_serve.protocol.routes import ADAPTER, ADAPTERS, INVOCATIONS, Route, RouteTable, canonical, check_method
from omni_sm_serve.protocol.values import Chunk

_NO_ATTRIBUTES = custom.Attributes()
UNROUTED = Route("unknown")


@lru_cache(maxsize=256)
def _split_target(target: str) -> tuple[str, bytes]:
    path, _, query = target.partition("?")
    return canonical(unquote(path)), quote(query, safe="=&%+").encode()


@dataclass(slots=True)
class Call:
    path: str
    method: str = "POST"
    query: bytes = b""
    # One value a name, so the value that is checked is the value that is sent on.
    headers: dict[bytes, bytes] = field(default_factory=dict)
    route: Route = UNROUTED
    attributes: custom.Attributes = _NO_ATTRIBUTES
    body: list[Chunk] = field(default_factory=list)
    choice: Choice | None = None
    batch_key: object = None

    # For the log.
    ignored_fields: list[str] | None = None
    received_bytes: int = 0
    queue_seconds: float = 0.0
    sent_at: float | None = None

    @classmethod
    def from_scope(cls, scope: Scope) -> Self:
        path = canonical(scope["path"].removeprefix(scope.get("root_path", "")))
        return cls(path, scope.get("method", "GET"), scope.get("query_string", b""), dict(scope["headers"]))

    @property
    def size(self) -> int:
        return sum(map(len, self.body))

    @property
    def adapter_header(self) -> str | None:
        return self.header(ADAPTER_HEADER)

    def header(self, name: bytes) -> str | None:
        return self.headers.get(name, b"").decode(errors="replace").strip() or None

    def read_attributes(self) -> None:
        if header := self.header(custom.HEADER):
            self.attributes = custom.parse_attributes(header)

    def find_route(self, table: RouteTable, default: str | None) -> None:
        self.route = table.find(self.path)
        check_method(self.route, self.method)
        if self.route.probe:
            return
        self.read_attributes()
        if self.route is INVOCATIONS and self.method == "POST":
            self.follow(self.attributes.route or default or self.path, table)

    def follow(self, target: str, table: RouteTable) -> None:
        """Points the call at the value of `route=`."""
        self.path, query = _split_target(target)
        self.query = query or self.query
        self.route = table.find(self.path)
        if self.route in (ADAPTERS, ADAPTER):
            raise ForbiddenError("/adapters is for SageMaker itself. Add an adapter as an inference component.")
        self.method = (self.attributes.method or ("POST" if "POST" in self.route.methods else "GET")).upper()
        if self.method not in ("GET", "POST", "DELETE"):
            raise BadRequestError(f"method= takes GET, POST or DELETE, not {quoted(self.method)}.", param="method")
        check_method(self.route, self.method)

    def scope_from(self, scope: Scope) -> Scope:
        """The scope that the engine sees."""
        return {
            **scope,
            "method": self.method,
            "root_path": "",
            "path": self.path,
            "raw_path": (self.path if self.path == self.route.path else quote(self.path)).encode(),
            "query_string": self.query,
            "headers": list(self.headers.items()),
        }
