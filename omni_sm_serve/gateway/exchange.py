"""One admitted HTTP request, as its handler gets it."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from starlette.types import Receive, Scope

from omni_sm_serve.gateway.access_log import LogEntry
from omni_sm_serve.gateway.queue.budget import Share
from omni_sm_serve.gateway.queue.work import Work
from omni_sm_serve.gateway.replies import Responder
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.transfer import receive_body

T = TypeVar("T")


@dataclass(slots=True)
class Exchange:
    call: Call
    scope: Scope
    receive: Receive
    responder: Responder
    work: Work
    share: Share
    entry: LogEntry

    async def read_body(self, limit: int) -> bytes:
        declared = self.call.headers.get(b"content-length", b"")
        body = await receive_body(self.receive, declared, limit, self.work, self.share)
        self.entry.received_bytes = len(body)
        return body

    def unless_left(self, result: Awaitable[T]) -> Awaitable[T]:
        """After `read_body`: gives up if the caller leaves. That cancels `result`, so shield what has to go on."""
        return self.work.wait_for(result, self.receive)
