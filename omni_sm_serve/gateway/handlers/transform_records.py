"""Converts one line of a JSON Lines body to a request, and its reply to one line."""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import msgspec
from msgspec.structs import replace
from starlette.types import Message

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError, RequestError
from omni_sm_serve.gateway.lora.select import ADAPTER_HEADER
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.protocol import attributes, jsoncodec, media
from omni_sm_serve.protocol.error_shape import error_body
from omni_sm_serve.protocol.routes import CHAT, INVOCATIONS, VIDEO, VIDEO_JOBS, canonical
from omni_sm_serve.protocol.values import Chunk, Fields

_STREAMING = ("stream", "stream_format", "stream_options")
_INHERITED_HEADERS = (b"authorization", ADAPTER_HEADER)


class Line(NamedTuple):
    data: bytes
    charset: str | None


@dataclass
class LineReply:
    """Collects the reply to one record. `take` is the ASGI `send`."""

    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    chunks: list[bytes] = field(default_factory=list)
    is_complete: bool = False
    is_gateways_error: bool = False

    @classmethod
    def of(cls, error: RequestError) -> Self:
        return cls(error.status, chunks=[error_body(error.status, str(error), param=error.param)])

    async def take(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], dict(message["headers"])
        else:
            self.chunks.append(message.get("body", b""))
            self.is_complete = not message.get("more_body")


class LineRecord:
    """Holds one record: `read` makes its `call` and `body`, and `result` writes its line of the output."""

    def __init__(self, call: Call, *, is_alone: bool) -> None:
        """`call` is the request that brought the whole body. Its custom attributes apply to each record."""
        self.call = call
        self._is_alone = is_alone
        self.body: list[Chunk] = []
        self._id: Any = None
        self._ignored: list[str] = []

    def read(self, line: Line, default_route: str | None, profile: EngineProfile) -> None:
        try:
            fields = jsoncodec.decode(line.data, "The record", line.charset)
        except BadRequestError:
            self._id = _id_in_refused(line.data)
            raise
        if not isinstance(fields, dict):
            raise BadRequestError("A record must be a JSON object, on one line.")
        self._id = fields.pop("id", None)
        by_shape = profile.main_route if fields.get("messages") is None else CHAT.path
        route = _text(fields, "route") or default_route or by_shape
        if route and canonical(route) == VIDEO_JOBS.path:  # a job would be lost when the instance ends
            route = VIDEO.path
        output = _text(fields, "output") or self._shared_output()
        self._ignored = [name for name in _STREAMING if fields.pop(name, None)]
        headers = {name: value for name, value in self.call.headers.items() if name in _INHERITED_HEADERS}
        headers[b"content-type"] = b"application/json"
        if isinstance(self._id, (str, int)):
            headers[b"x-request-id"] = quote(str(self._id)[:64], safe=" /:@").encode()
        tenant = attributes.one_tenant(self.call.tenant, _text(fields, "tenant"))
        call = self.call.changed(route=route or INVOCATIONS.path, output=output, tenant=tenant)
        self.call = replace(call, headers=headers, is_record=True)
        self.body = jsoncodec.encode(fields)

    def _shared_output(self) -> str | None:
        output = self.call.attributes.output
        if output and not output.endswith("/") and not self._is_alone:
            raise BadRequestError("Many records would overwrite each other at output=. End it with /, as a folder.")
        return output

    def result(self, reply: LineReply) -> bytes:
        line: Fields = {"id": self._id, "status": reply.status}
        body, kind = b"".join(reply.chunks), reply.headers.get(b"content-type", b"").decode("latin-1")
        if reply.status >= 400:
            line["error"] = msgspec.json.decode(body)["error"]
        elif kind.startswith("application/json") and body:
            line["body"] = msgspec.Raw(body.translate(None, b"\r\n"))  # JSON has them only between its values
        else:
            line["body"] = {"content_type": kind, "b64_json": media.to_data_url(body, None)}
        said = reply.headers.get(attributes.HEADER, b"").decode("latin-1")
        stated = {"usage": attributes.usage_in(said), "adapter_version": attributes.stated_in(said, "adapter_version")}
        line |= {name: value for name, value in stated.items() if value}
        if (ignored := attributes.ignored_in(said)) or self._ignored:
            line["ignored"] = [*self._ignored, *ignored]
        return b"".join([*jsoncodec.encode(line), b"\n"])


def _id_in_refused(line: bytes) -> Any:
    """Returns the id of a record that is not valid JSON, if Python can read it.

    Python and pandas write NaN for a missing value. The caller should still be able to tell which row failed.
    """
    with contextlib.suppress(ValueError, msgspec.DecodeError, LookupError, TypeError, RecursionError):
        return msgspec.json.decode(json.dumps(json.loads(line)["id"]))
    return None


def _text(fields: Fields, name: str) -> str | None:
    value = fields.pop(name, None)
    if not isinstance(value, str | None):
        raise BadRequestError(f"A record's {name} must be a string.", param=name)
    return value and value.strip()
