"""One JSON object per line on standard output, which CloudWatch Logs Insights reads as fields."""

import asyncio
import logging
import sys
import threading
from datetime import UTC, datetime
from typing import Any

import msgspec

log = logging.getLogger("omni_sm_serve")


class _JsonLines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._pending: list[bytes] = []
        self._lock = threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = dict(getattr(record, "fields", {}))
            if record.exc_info:
                fields["traceback"] = logging.Formatter().formatException(record.exc_info)
            self.flush()
            write_line(_line(record.levelname, record.getMessage().encode(errors="replace").decode(), fields))
        except Exception:
            self.handleError(record)

    def emit_soon(self, line: bytes) -> None:
        """The lines of one turn of the event loop go out in one write."""
        with self._lock:
            if not self._pending:
                asyncio.get_running_loop().call_soon(self.flush)
            self._pending.append(line)

    def flush(self) -> None:
        with self._lock:
            lines, self._pending = self._pending, []
            if lines:
                write_line(b"\n".join(lines))


_handler = _JsonLines()


def _line(level: str, message: str, fields: dict[str, Any]) -> bytes:
    return msgspec.json.encode({"time": datetime.now(UTC), "level": level, "message": message, **fields})


def log_often(level: int, message: str, fields: dict[str, Any]) -> None:
    """For the event loop. Where only our handler listens, this skips `logging`: a tenth of a request's CPU."""
    if log.propagate or log.filters or log.handlers != [_handler]:
        log.log(level, message, extra={"fields": fields})
    elif log.isEnabledFor(level):
        _handler.emit_soon(_line(logging.getLevelName(level), message, fields))


def write_line(line: bytes) -> None:
    # Below the text layer, where the engine adds a prefix to each line of its own process.
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def configure_logging() -> None:
    """Leaves the logger alone if the application has given it a handler already."""
    if not log.handlers:
        log.addHandler(_handler)
        log.setLevel(logging.INFO)
        log.propagate = False
