"""Writes the one log line of each request or socket. The line holds no prompt, media or secret."""

import logging
import random
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from omni_sm_serve.gateway.lora.select import SelectedAdapter
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.usage.counts import Usage
from omni_sm_serve.logs import log_often
from omni_sm_serve.plugin_api import ID_HEADER, plain_id

_ID_HEADERS = (b"x-amzn-sagemaker-inference-id", b"x-amzn-sagemaker-request-id", b"x-request-id")
_LONGEST_QUOTED_ID = 96


@dataclass(slots=True)
class LogEntry:
    """Collects the fields of a request's log line while the request is handled."""

    # Replaced at each step of routing, so that a refusal is logged with what was known.
    call: Call
    started: float = field(default_factory=time.monotonic)
    work: Work | None = None
    selected: SelectedAdapter | None = None
    ignored_fields: list[str] | None = None
    usage: Usage = field(default_factory=Usage)
    received_bytes: int = 0
    queue_seconds: float = 0.0
    sent_at: float | None = None
    _id: str | None = None

    @property
    def id(self) -> str:
        self._id = self._id or _id_of(self.call)
        return self._id

    def identify_call(self) -> None:
        """Adds the id to the call's headers, so that the engine's lines about the call can be found by it."""
        self.call = replace(self.call, headers=self.call.headers | {ID_HEADER: plain_id(self.id).encode()})

    def attributes(self) -> dict[str, str | None]:
        """Returns the custom attributes with which a caller can find this line, and knows what it has used so far."""
        return {
            "id": quote(self.id, safe="")[:_LONGEST_QUOTED_ID],
            "adapter_version": self.selected.version if self.selected else None,
            "usage": self.usage.attribute,
        }

    def write(self, status: int, sent_bytes: int, error: str | None) -> None:
        now = time.monotonic()
        fields: dict[str, Any] = {
            "id": self.id,
            "method": self.call.method,
            "route": self.call.route.path,
            **billing_fields(self.call, self.selected, self.usage),
            "status": status,
            "queue_ms": round(self.queue_seconds * 1000),
            "engine_ms": round((now - (self.sent_at or now)) * 1000),
            "total_ms": round((now - self.started) * 1000),
            "bytes_in": self.received_bytes,
            "bytes_out": sent_bytes,
        }
        if error:  # only ours: the engine's messages quote the request
            fields["error"] = error[:300].encode(errors="replace").decode()
        if self.ignored_fields:
            fields["ignored_fields"] = self.ignored_fields
        log_often(logging.ERROR if is_our_failure(status) else logging.INFO, "request", fields)


def is_our_failure(status: int) -> bool:
    """Says whether an HTTP status or a socket's close code puts the fault on this side."""
    return 500 <= status < 600 or status == 1011


def billing_fields(call: Call, selected: SelectedAdapter | None, usage: Usage) -> dict[str, Any]:
    """Returns who has used what, for the line of a request, a socket or a job."""
    fields = {"tenant": call.tenant, "adapter": selected and selected.adapter.name, **usage.log_fields}
    return fields | {"adapter_version": version} if (version := selected and selected.version) else fields


def _id_of(call: Call) -> str:
    for name in _ID_HEADERS:
        if known := call.headers.get(name):
            return known[:64].decode(errors="replace")
    return f"{random.getrandbits(64):016x}"
