"""Fetches one line's result. A request is retried only if it is certain that nothing was generated for it."""

import random
import threading
import time
from collections.abc import Callable

from omni_sm_serve.aws import Client, Result, Submission
from omni_sm_serve.aws.runtime.client import path_of
from omni_sm_serve.aws.runtime.transport import is_retryable
from omni_sm_serve.batch.lines import Line
from omni_sm_serve.errors import InvocationError, OmniError
from omni_sm_serve.protocol.routes import VIDEO, VIDEO_JOBS

FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 20.0


class StoppedError(OmniError):
    """The run is ending, and the line is left for the next."""


class Sender:
    """Sends requests for all threads of a run, and backs off while the target is busy."""

    def __init__(self, client: Client, *, has_queue: bool, s3_input: str | None, timeout: float) -> None:
        """Takes `has_queue=True` for an async endpoint."""
        self._client = client
        self._has_queue = has_queue
        self._s3_input = s3_input
        self._timeout = timeout
        self._answered_at = time.monotonic()
        self.stopping = threading.Event()
        # This says why the last request was told to wait. The next result clears it.
        self.delay: str | None = None

    def fetch(self, line: Line, token: str | None, on_submitted: Callable[[str], None]) -> Result:
        """Returns the line's result.

        With the `token` of an earlier run's submission, it waits for that one unless it has failed.
        """
        if token and (earlier := self._client.resume(token)).status() != "failed":
            return earlier.result(on_progress=self._check_stop)
        pause = FIRST_PAUSE_SECONDS
        while True:
            self._check_stop()
            try:
                result = self._attempt(line, on_submitted)
            except InvocationError as error:
                if not is_retryable(error):
                    raise
                self.delay = str(error)
                if time.monotonic() > self._answered_at + self._timeout:
                    raise StoppedError(f"The target accepted no request for {self._timeout:g} s. {error}") from error
            else:
                self._answered_at, self.delay = time.monotonic(), None
                return result
            self.stopping.wait(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _attempt(self, line: Line, on_submitted: Callable[[str], None]) -> Result:
        is_job = path_of(line.route) == VIDEO_JOBS.path
        # A request that timed out may still finish, and must not overwrite the result of its edited line.
        attributes = f"{line.attributes},output_order={time.time_ns() // 1000}" if line.output else line.attributes
        if not (is_job or self._has_queue):
            return self._client.invoke(line.route, line.body, attributes=attributes)
        route = VIDEO.path if is_job and self._has_queue else line.route
        submission = self._client.submit(route, line.body, attributes=attributes, s3_input=self._s3_input)
        on_submitted(submission.token)
        return self._collect(submission)

    def _collect(self, submission: Submission) -> Result:
        try:
            return submission.result(on_progress=self._check_stop)
        except InvocationError as error:
            if self._has_queue:
                raise
            raise InvocationError(str(error)) from error  # drop the status: a busy poll must not start a second job

    def _check_stop(self, _progress: str = "") -> None:
        if self.stopping.is_set():
            raise StoppedError
