"""The one log line of a request or a socket. It holds no prompt, media or secret."""

import logging
import random
import time
from typing import Any

from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.logs import log_often

_ID_HEADERS = (b"x-amzn-sagemaker-inference-id", b"x-amzn-sagemaker-request-id", b"x-request-id")


def log_call(call: Call, status: int, started: float, sent_bytes: int, error: str | None) -> None:
    now = time.monotonic()
    known_id = next(filter(None, map(call.headers.get, _ID_HEADERS)), None)
    fields: dict[str, Any] = {
        "id": known_id[:64].decode(errors="replace") if known_id else f"{random.getrandbits(64):016x}",
        "method": call.method,
        "route": call.route.path,
        "adapter": call.choice and call.choice.adapter.name,
        "status": status,
        "queue_ms": round(call.queue_seconds * 1000),
        "engine_ms": round((now - call.sent_at) * 1000) if call.sent_at else 0,
        "total_ms": round((now - started) * 1000),
        "bytes_in": call.received_bytes,
        "bytes_out": sent_bytes,
    }
    if error:  # only ours: the engine's messages quote the request
        fields["error"] = error[:300].encode(errors="replace").decode()
    if call.ignored_fields:
        fields["ignored_fields"] = call.ignored_fields
    level = logging.ERROR if 500 <= status < 600 or status == 1011 else logging.INFO
    log_often(level, "request", fields)
