"""Times one request, from its first byte to the last byte of its result."""

import contextlib
import itertools
import json
import time
from dataclasses import dataclass
from typing import Any

from omni_sm_serve.aws import Client, Reply, Request
from omni_sm_serve.errors import InvocationError, OmniError
from omni_sm_serve.protocol.routes import VIDEO_JOBS
from omni_sm_serve.suite.replies import SHAPE_ERRORS, await_token, is_event_stream

# Polling makes a job look longer by at most this share, or by the shortest pause.
_PAUSE_SHARE = 0.02
_SHORTEST_PAUSE = 0.02


@dataclass(frozen=True)
class RoundTrip:
    """Holds a reply and its times, from time.perf_counter.

    `result` is `reply`, except for a video job, where it is the video.
    """

    reply: Reply
    result: Reply
    started: float
    first_token: float | None
    ended: float


class Caller(contextlib.AbstractContextManager["Caller"]):
    """Sends timed requests, from any number of threads.

    Leaving the `with` block deletes the video jobs that it made.
    """

    def __init__(self, client: Client, timeout: float) -> None:
        self._client = client
        self._timeout = timeout
        self._jobs: list[str] = []

    def call(self, request: Request, *, streamed: bool) -> RoundTrip:
        started = time.perf_counter()
        reply, first_token = self._stream(request) if streamed else (self._client.send(request), None)
        is_job = (request.route or "").partition("?")[0] == VIDEO_JOBS.path
        result = self._finish_job(reply, started) if is_job else reply
        return RoundTrip(reply, result, started, first_token, time.perf_counter())

    def _stream(self, request: Request) -> tuple[Reply, float | None]:
        with self._client.open_stream(request) as stream:
            watched, kept = itertools.tee(stream)
            first_token = time.perf_counter() if is_event_stream(stream.content_type) and await_token(watched) else None
            return Reply(stream.content_type, b"".join(kept)), first_token

    def _finish_job(self, reply: Reply, started: float) -> Reply:
        job = _read_job(reply)
        self._jobs.append(route := f"{VIDEO_JOBS.path}/{job['id']}")
        while job["status"] in ("queued", "in_progress"):
            if (waited := time.perf_counter() - started) > self._timeout:
                raise OmniError(f"The video job is still {job['status']} after {self._timeout:g} s (--timeout).")
            time.sleep(max(_SHORTEST_PAUSE, waited * _PAUSE_SHARE))
            job = _read_job(self._client.send(Request(route, b"{}")))
        if job["status"] != "completed":
            raise OmniError(f"The video job {job['status']}: {job.get('error')}")
        return self._client.send(Request(f"{route}/content", b"{}"))

    def __exit__(self, *_: object) -> None:
        while self._jobs:
            try:
                self._client.send(Request(self._jobs.pop(), b"{}", attributes="method=DELETE"))
            except InvocationError as error:
                if error.status is None:  # the server is gone, and each further call would wait as long
                    return


def _read_job(reply: Reply) -> dict[str, Any]:
    with contextlib.suppress(*SHAPE_ERRORS):
        job: dict[str, Any] = json.loads(reply.body)
        if job["id"] and job["status"]:
            return job
    raise OmniError(f"The reply is not a video job with an id and a status: it begins {reply.body[:60]!r}.")
