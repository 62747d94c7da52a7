"""Tracks requests whose result is collected later: those on an async endpoint, and video jobs."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from omni_sm_serve.aws.runtime import cancellation
from omni_sm_serve.aws.runtime.receipts import Receipt
from omni_sm_serve.aws.runtime.reply_parser import read_reply
from omni_sm_serve.aws.runtime.result import Result
from omni_sm_serve.aws.runtime.transport import Reply, Request, is_retryable
from omni_sm_serve.aws.sdk import LONGEST_CALL_SECONDS
from omni_sm_serve.errors import InvocationError, InvocationTimeoutError
from omni_sm_serve.progress import Progress
from omni_sm_serve.protocol.routes import VIDEO_JOB

if TYPE_CHECKING:
    from omni_sm_serve.aws.runtime.client import Client
    from omni_sm_serve.aws.runtime.endpoint import Endpoint

State = Literal["queued", "in_progress", "completed", "failed"]

# A poll that fails transiently is retried for this long. Unlike a generation, a poll is safe to repeat.
OUTAGE_SECONDS = 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
# SageMaker queues a request for up to six hours.
_ASYNC_LIFE_SECONDS = 6 * 3600 + LONGEST_CALL_SECONDS


class Submission(ABC):
    """Tracks a request that `Client.submit` started.

    Another process gets the same handle from `Client(target).resume(token)`.
    """

    def __init__(self, receipt: Receipt, timeout: float) -> None:
        self._receipt = receipt
        self._timeout = timeout

    @property
    def id(self) -> str:
        """Returns SageMaker's InferenceId, or the job's id."""
        return self._receipt.id

    @property
    def location(self) -> str:
        """Returns where the result will be: an S3 object, or the route of the job's video."""
        return self._receipt.location

    @property
    def token(self) -> str:
        """Returns one line of text for `Client.resume`. It holds neither the request nor credentials."""
        return self._receipt.token

    @abstractmethod
    def status(self) -> State:
        """Polls once, and returns the state. An async request is "in_progress" even while it is queued."""

    @abstractmethod
    def result(self, *, on_progress: Progress | None = None) -> Result:
        """Waits for the result, up to the client's time-out. Raises InvocationError if the request failed."""

    def _polls(self, more: str = "") -> Iterator[None]:
        """Yields once for each poll, with a growing pause in between. Raises when the time-out has passed."""
        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
        while True:
            yield
            if (left := deadline - time.monotonic()) <= 0:
                raise InvocationTimeoutError(
                    f"No result after {self._timeout:g} s.{more} {self._receipt.location_hint}"
                )
            cancellation.sleep(min(pause, left))
            pause = min(pause * 1.5, _LONGEST_PAUSE)


class AsyncRequest(Submission):
    """Tracks a request to an async endpoint, by polling S3."""

    def __init__(self, receipt: Receipt, timeout: float, endpoint: "Endpoint") -> None:
        super().__init__(receipt, timeout)
        self._endpoint = endpoint
        self._outcome: Reply | InvocationError | None = None

    def status(self) -> State:
        if not isinstance(outcome := self._poll(), Reply):
            return "in_progress" if outcome is None else "failed"
        try:
            self.result()
        except InvocationError:  # a stream that ended in an error is stored as a success
            return "failed"
        return "completed"

    def result(self, *, on_progress: Progress | None = None) -> Result:
        reply = self.reply(on_progress)
        return read_reply(reply.content_type, [reply.body], "pcm" if self._receipt.is_pcm else None)

    def reply(self, on_progress: Progress | None) -> Reply:
        hint = "" if self._receipt.failure else " Without an S3FailurePath, a failure shows only in the log."
        polls = self._polls(hint)
        while not isinstance(self._outcome, Reply):
            next(polls)
            if on_progress:
                on_progress(f"Waiting for {self.location}")
            if isinstance(outcome := self._poll(), InvocationError):
                raise outcome
        return self._outcome

    def _poll(self) -> Reply | InvocationError | None:
        self._outcome = self._outcome or self._endpoint.outcome(self._receipt)
        if not self._outcome and time.time() > self._receipt.submitted_at + _ASYNC_LIFE_SECONDS:
            return InvocationError(
                f"The request has expired in SageMaker's queue, or {self.location} was removed. Submit it again."
            )
        return self._outcome


class VideoJob(Submission):
    """Tracks a job of /v1/videos, by polling the server."""

    def __init__(self, receipt: Receipt, timeout: float, target: "Client") -> None:
        super().__init__(receipt, timeout)
        self._target = target

    def status(self) -> State:
        state: State = self._poll()["status"]
        return state

    def result(self, *, on_progress: Progress | None = None) -> Result:
        for _ in self._polls():
            job = self._with_retries(self._poll, on_progress)
            if job["status"] == "failed":
                error = job.get("error") or {}
                status = error.get("code") if isinstance(error.get("code"), int) else None
                raise InvocationError(f"The job {self.id} failed: {error.get('message')}", status=status)
            if job["status"] == "completed":
                break
            if on_progress:
                on_progress(f"Waiting for the job {self.id}: {job['status']}, {job.get('progress') or 0}%")
        result = Result() if job.get("outputs") else self._with_retries(self._download, on_progress)
        return replace(
            result, documents=(job,), ignored=self._receipt.ignored, request_id=self.id, usage=job.get("usage", {})
        )

    def _poll(self) -> dict[str, Any]:
        _, mark, query = self.location.partition("?")  # which names the job's tenant
        try:
            reply = self._target.send(Request(VIDEO_JOB.path.format(video_id=self.id) + mark + query, b"{}"))
        except InvocationError as error:
            if error.status not in (400, 404, 422, 500):  # without a store, the poll of a failed job is an error
                raise
            message = str(error)
            if error.status == 404:
                message += " It has expired, or is on another instance and there is no OMNI_SM_STORE."
            return {"status": "failed", "error": {"code": error.status, "message": message}}
        return job_in(reply)

    def _download(self) -> Result:
        """Downloads the video as a response stream, to which SageMaker's limit on a reply's size does not apply."""
        with self._target.open_stream(Request(self.location, b"{}")) as stream:
            return read_reply(stream.content_type, stream, None)

    def _with_retries(self, call: Callable[[], Any], on_progress: Progress | None) -> Any:
        deadline = time.monotonic() + min(OUTAGE_SECONDS, self._timeout)
        while True:
            try:
                return call()
            except InvocationError as error:
                is_transient = is_retryable(error) or (error.status or getattr(error, "aws_status", None) or 500) >= 500
                if not is_transient or time.monotonic() >= deadline:
                    raise InvocationError(f"{error} {self._receipt.location_hint}", status=error.status) from error
                if on_progress:
                    on_progress(f"Asking again for the job {self.id}. {error}")
                cancellation.sleep(min(_LONGEST_PAUSE, OUTAGE_SECONDS / 10))


def job_in(reply: Reply) -> dict[str, Any]:
    try:
        job: dict[str, Any] = json.loads(reply.body)
        return job | {"id": job["id"], "status": job["status"]}
    except (ValueError, TypeError, KeyError):
        raise InvocationError("The reply does not describe a video job.") from None
