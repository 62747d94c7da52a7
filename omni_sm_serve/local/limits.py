"""Lists SageMaker's limits. Those that differ between accounts, or that take long to reach, can be set."""

from dataclasses import dataclass

ERROR_CHARACTERS = 2048
ASYNC_INLINE_BYTES = 128_000
ASYNC_INPUT_BYTES = 1024**3
ASYNC_TIMEOUT_SECONDS = 900
ASYNC_TTL_SECONDS = 21_600
ASYNC_CONCURRENCY = 4
PING_SECONDS = 60
MISSED_PONGS = 5


@dataclass(frozen=True)
class Limits:
    payload_bytes: int = 6 * 1024**2
    timeout: float = 60
    stream_timeout: float = 8 * 60
    bidi_timeout: float = 30 * 60
