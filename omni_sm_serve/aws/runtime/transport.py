"""Defines the raw requests, replies and errors that calls to a container and to an endpoint share."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from omni_sm_serve.errors import InvocationError, InvocationTimeoutError, UndeliveredError, quoted
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.error_shape import read_engine_error

CONNECT_SECONDS = 30.0


@dataclass(frozen=True)
class Request:
    """Describes one call to /invocations.

    `attributes` are custom attributes besides the route, such as "adapter=ink".
    """

    route: str | None
    body: bytes = field(default=b"", repr=False)
    content_type: str = "application/json"
    attributes: str = ""

    def __post_init__(self) -> None:
        header = self.custom_attributes
        if len(header) > limits.ATTRIBUTE_CHARS or not (header.isascii() and header.isprintable()):
            raise InvocationError(
                f"The route and attributes must fit in {limits.ATTRIBUTE_CHARS} printable ASCII characters, "
                f"which {quoted(header)} does not."
            )

    def with_attributes(self, more: str) -> "Request":
        return replace(self, attributes=",".join(filter(None, (self.attributes, more))))

    @property
    def custom_attributes(self) -> str:
        """Returns the value of the X-Amzn-SageMaker-Custom-Attributes header."""
        return ",".join(filter(None, (self.route and f"route={self.route}", self.attributes.strip())))


@dataclass(frozen=True)
class Reply:
    """Holds a whole, successful reply."""

    content_type: str
    body: bytes = field(repr=False)
    custom_attributes: str = ""


@dataclass(frozen=True)
class Stream:
    """Holds a successful reply that is still arriving. Iterate over it once; chunks may be split at any byte."""

    content_type: str
    chunks: Iterator[bytes]
    custom_attributes: str = ""

    def __iter__(self) -> Iterator[bytes]:
        return self.chunks


class Socket(Protocol):
    """Sends and receives on a bidirectional stream. Text frames are `str`, and binary frames are `bytes`."""

    # This is the reason that the other side gave, once `receive` has met its close.
    close_reason: str

    def send(self, frame: str | bytes) -> None:
        """Sends one frame. It does nothing once the other side has closed: `receive` then says why."""

    def receive(self) -> str | bytes | None:
        """Returns the next whole frame, or None after a normal close. Any other close raises InvocationError."""

    def close(self, code: int = 1000, reason: str = "") -> None:
        """Closes the socket, and ends a `receive` in another thread. SageMaker passes on no code or reason."""


def status_error(status: int, body: bytes) -> InvocationError:
    message = f"The container answered {status}: {read_engine_error(status, body)}"
    return InvocationError(message, status=status, body=body)


def is_retryable(error: InvocationError) -> bool:
    """Returns whether nothing was generated, and the same request may succeed after a pause."""
    return error.aws_status == 429 if isinstance(error, UndeliveredError) else error.status in (429, 503)


def closed_error(code: int | None, reason: str) -> InvocationError:
    closed = f"The container closed the stream with code {code}" if code else "The stream broke"
    return InvocationError(f"{closed}: {reason or 'no reason was given.'}", status=code)


def timeout_error(seconds: float) -> InvocationTimeoutError:
    return InvocationTimeoutError(
        f"Nothing arrived for {seconds:g} s. The request was not sent again; the engine may still be working on it."
    )
