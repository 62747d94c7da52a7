"""Sends the lines that have no result yet, from a pool of threads."""

import collections
import threading
import time
from collections.abc import Callable, Sequence

from omni_sm_serve.aws import Result
from omni_sm_serve.batch.lines import Line
from omni_sm_serve.batch.manifest import Manifest
from omni_sm_serve.batch.sender import Sender, StoppedError
from omni_sm_serve.errors import InvocationError, OmniError, UndeliveredError

# The run stops after this many lines in a row have reached no container, as the rest would not either.
_UNDELIVERED_IN_A_ROW = 10


class BatchRun:
    """Sends the pending lines, records each outcome in the manifest, and keeps the counts."""

    def __init__(self, lines: Sequence[Line], manifest: Manifest, sender: Sender, say: Callable[[str], None]) -> None:
        self._manifest = manifest
        self.sender = sender
        self._say = say
        self._waiting = collections.deque(line for line in lines if not (line.problem or manifest.is_done(line)))
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._undelivered = 0
        self._ignored: set[str] = set()
        self.total = len(lines)
        self.failed = 0
        for line in lines:
            if line.problem:
                self._fail(line, line.problem)
        self.done = self.done_before = self.total - self.failed - len(self._waiting)
        # This says why the run ended early, unless Ctrl-C ended it.
        self.stop_reason: str | None = None

    def start(self, concurrency: int) -> None:
        """Starts the threads. They are daemons, so that a second Ctrl-C need not wait for them."""
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(concurrency)]
        for thread in self._threads:
            thread.start()

    @property
    def is_running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        while line := self._next():
            try:
                self._do(line)
            except StoppedError as error:
                self._stop(str(error))
            except OSError as error:
                self._stop(f"The result of line {line.number} could not be saved: {error}")

    def _next(self) -> Line | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting and not self.sender.stopping.is_set() else None

    def _stop(self, why: str) -> None:
        self.stop_reason = self.stop_reason or why or None
        self.sender.stopping.set()

    def _do(self, line: Line) -> None:
        began, token = time.monotonic(), self._manifest.token(line)
        try:
            result = self.sender.fetch(line, token, lambda new: self._manifest.record(line, "submitted", token=new))
        except StoppedError:
            raise
        except OmniError as error:
            token = self._manifest.token(line)
            self._fail(line, str(error), code=getattr(error, "status", None), token=token)
            self._undelivered = self._undelivered + 1 if isinstance(error, UndeliveredError) else 0
            if self._undelivered >= _UNDELIVERED_IN_A_ROW or not isinstance(error, InvocationError):
                raise StoppedError(f"No request gets through. {error}") from error
        else:
            self._undelivered = 0
            self._keep(line, result, round(time.monotonic() - began, 3))

    def _keep(self, line: Line, result: Result, seconds: float) -> None:
        files = self._manifest.save(line, result.media, is_whole=not result.failures)
        reply = result.documents[-1] if result.documents and not (result.media or result.text) else None
        details = {"text": result.text, "reply": reply, "ignored": result.ignored, "seconds": seconds}
        if result.failures or not (files or result.text or result.documents):
            self._fail(line, " ".join(result.failures) or "The reply is empty.", files=files, **details)
            return
        self._manifest.record(line, "done", files, **details)
        with self._lock:
            self.done += 1
            if new := sorted(set(result.ignored) - self._ignored):
                self._ignored.update(new)
                self._say(f"Ignored by the server, first in line {line.number}: {', '.join(new)}")

    def _fail(self, line: Line, error: str, files: Sequence[str] = (), **details: object) -> None:
        self._manifest.record(line, "failed", files, error=error, **details)
        with self._lock:
            self.failed += 1
            self._say(f"Line {line.number}: {error}")
