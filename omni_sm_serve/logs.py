"""Logs one JSON object per line to standard output, which CloudWatch Logs Insights reads as fields."""

import atexit
import logging
import os
import select
import threading
import time
from collections import deque
from datetime import UTC, datetime
from typing import Any

import msgspec

log = logging.getLogger("omni_sm_serve")

BUFFER_BYTES = 4 * 2**20
_STDOUT = 1  # this bypasses `sys.stdout`, where the engine adds a prefix to each line of its own process
# Lines are batched for this long. Waking the writer for each line would cost a request more than building the line.
_GATHER_SECONDS = 0.02
_WRITE_BYTES = 16 * 2**10
# At exit, the first wait is for all lines. The second is for only the last few.
_LAST_WAITS_SECONDS = (0.3, 0.7)


class _Output:
    """Buffers log lines and writes them from a thread, so that a stalled reader blocks no request.

    A full buffer drops its oldest lines, as the newest ones explain a failure.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.flush)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._lines: deque[bytes] = deque()
        self._size = 0
        self._writer: threading.Thread | None = None
        self._busy = False
        self._reported = 0
        self.dropped = 0

    def write_line(self, line: bytes) -> None:
        with self._changed:
            self._lines.append(line)
            self._size += len(line)
            self._trim(BUFFER_BYTES)
            if not self._busy:
                self._wake_writer()

    def wait(self, seconds: float) -> None:
        """Waits until all lines are written, but no longer than this."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy, seconds)

    def flush(self) -> None:
        for seconds in _LAST_WAITS_SECONDS:
            self.wait(seconds)
            with self._changed:
                self._trim(_WRITE_BYTES)

    def _trim(self, size: int) -> None:
        while self._size > size and len(self._lines) > 1:
            self._size -= len(self._lines.popleft())
            self.dropped += 1

    def _wake_writer(self) -> None:
        self._busy = True
        self._changed.notify_all()
        if self._writer is None:
            self._writer = threading.Thread(target=self._write_forever, name="omni-sm-log", daemon=True)
            self._writer.start()

    def _write_forever(self) -> None:
        while True:
            lines = self._take()
            try:
                _write_all(b"\n".join([*lines, b""]))
            except OSError:
                with self._changed:
                    self.dropped += len(lines)
            if self._size < _WRITE_BYTES:
                time.sleep(_GATHER_SECONDS)

    def _take(self) -> deque[bytes]:
        with self._changed:
            if not self._lines:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines)
            lines, keep = deque[bytes](), self._size - _WRITE_BYTES
            while self._lines and self._size > keep:
                lines.append(self._lines.popleft())
                self._size -= len(lines[-1])
            if missing := self.dropped - self._reported:
                self._reported = self.dropped
                message = f"{missing:,} lines of the log were dropped, because standard output did not take them."
                lines.appendleft(_line("WARNING", message, {"dropped_lines": missing}))
            return lines


def _write_all(data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(_STDOUT, rest) :]
        except BlockingIOError:
            select.select([], [_STDOUT], [])


output = _Output()


class _JsonLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = dict(getattr(record, "fields", {}))
            if record.exc_info:
                fields["traceback"] = logging.Formatter().formatException(record.exc_info)
            output.write_line(_line(record.levelname, record.getMessage().encode(errors="replace").decode(), fields))
        except Exception:
            self.handleError(record)


_handler = _JsonLines()


def _line(level: str, message: str, fields: dict[str, Any]) -> bytes:
    return msgspec.json.encode({"time": datetime.now(UTC), "level": level, "message": message, **fields})


def log_often(level: int, message: str, fields: dict[str, Any]) -> None:
    """Logs a line on a hot path.

    If only our handler listens, it bypasses `logging`, which would take a tenth of a request's CPU time.
    """
    if log.propagate or log.filters or log.handlers != [_handler]:
        log.log(level, message, extra={"fields": fields})
    elif log.isEnabledFor(level):
        output.write_line(_line(logging.getLevelName(level), message, fields))


def configure_logging() -> None:
    """Sets up JSON logging, unless the application has given the logger a handler already."""
    if not log.handlers:
        log.addHandler(_handler)
        log.setLevel(logging.INFO)
        log.propagate = False
