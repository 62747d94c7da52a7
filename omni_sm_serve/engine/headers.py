"""Extracts the headers and the target that the HTTP and WebSocket relays forward."""

from collections.abc import Iterable
from urllib.parse import quote

from starlette.types import Scope

# These belong to one connection, or are set anew by the server or client that sends the message on.
_PER_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization te trailer transfer-encoding upgrade "
    b"host date server expect".split()
)


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [header for header in headers if header[0] not in _PER_HOP]


def target_of(scope: Scope) -> str:
    path = (scope.get("raw_path") or b"").decode("latin-1") or quote(scope["path"])
    query = scope.get("query_string")
    return f"{path}?{quote(query, safe='%!$&()*+,/:;=?@[]')}" if query else path
