"""One JSON object per line on standard output, which CloudWatch Logs Insights reads as fields."""

import logging
import sys
from datetime import UTC, datetime

import msgspec

log = logging.getLogger("omni_sm_serve")


class _JsonLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = {
                "time": datetime.fromtimestamp(record.created, UTC),
                "level": record.levelname,
                "message": record.getMessage().encode(errors="replace").decode(),
                **getattr(record, "fields", {}),
            }
            if record.exc_info:
                line["traceback"] = logging.Formatter().formatException(record.exc_info)
            write_line(msgspec.json.encode(line))
        except Exception:
            self.handleError(record)


def write_line(line: bytes) -> None:
    # Below the text layer, where the engine adds a prefix to each line of its own process.
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def configure_logging() -> None:
    """Leaves the logger alone if the application has given it a handler already."""
    if not log.handlers:
        log.addHandler(_JsonLines())
        log.setLevel(logging.INFO)
        log.propagate = False
