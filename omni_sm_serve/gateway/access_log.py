"""Writes the one log line of each request or socket. The line holds no prompt, media or secret."""

import logging
import random
import time
from dataclasses import dataclass, field
from typing import Any

from omni_sm_serve.gateway.lora.select import SelectedAdapter
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.logs import log_often

_ID_HEADERS = (b"x-amzn-sagemaker-inference-id", b"x-amzn-sagemaker-request-id", b"x-request-id")


@dataclass(slots=True)
class LogEntry:
    """Collects the fields of a request's log line while the request is handled."""

    # Replaced at each step of routing, so that a refusal is logged with what was known.
    call: Call
    started: float = field(default_factory=time.monotonic)
    selected: SelectedAdapter | None = None
    ignored_fields: list[str] | None = None
    received_bytes: int = 0
    queue_seconds: float = 0.0
    sent_at: float | None = None

    def write(self, status: int, sent_bytes: int, error: str | None) -> None:
        now = time.monotonic()
        fields: dict[str, Any] = {
            "id": _id_of(self.call),
            "method": self.call.method,
            "route": self.call.route.path,
            "adapter": self.selected and self.selected.adapter.name,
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
        is_our_failure = 500 <= status < 600 or status == 1011
        log_often(logging.ERROR if is_our_failure else logging.INFO, "request", fields)


def _id_of(call: Call) -> str:
    for name in _ID_HEADERS:
        if known := call.headers.get(name):
            return known[:64].decode(errors="replace")
    return f"{random.getrandbits(64):016x}"
