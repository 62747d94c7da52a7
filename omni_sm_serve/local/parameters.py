"""Validates each operation's headers and body, and selects the headers that reach the container and the caller."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.requests import Request

from omni_sm_serve.errors import quoted
from omni_sm_serve.local.api_errors import ApiError, ModelError, ValidationError

_X = "X-Amzn-SageMaker-"
_NAME = r"[a-zA-Z0-9](-*[a-zA-Z0-9])*"
_PAIR = r"[a-zA-Z0-9][\w-]*=([\w.~-]|%[0-9A-Fa-f]{2})+"


@dataclass(frozen=True)
class TextParameter:
    """Validates a text parameter of the API, by its length and pattern."""

    header: str
    longest: int
    pattern: str = r"[ -~]*"

    def read(self, headers: Mapping[str, str], fault: type[ApiError] = ValidationError) -> str | None:
        value = headers.get(self.header)
        if value is None:
            return None
        if len(value) > self.longest:
            raise fault(f"{self.header} has {len(value)} characters; the limit is {self.longest}.")
        if not re.fullmatch(self.pattern, value, re.ASCII):
            raise fault(f"{self.header} must match {self.pattern}, and {quoted(value)} does not.")
        return value


@dataclass(frozen=True)
class SecondsParameter:
    """Validates a header that holds a whole number of seconds."""

    header: str
    least: int
    most: int

    def read(self, headers: Mapping[str, str]) -> int | None:
        value = TextParameter(self.header, 10, r"\d+").read(headers)
        if value is None:
            return None
        if not self.least <= int(value) <= self.most:
            raise ValidationError(f"{self.header} must be from {self.least} to {self.most}, not {value}.")
        return int(value)


ENDPOINT = TextParameter("EndpointName", 63, _NAME)
ATTRIBUTES = TextParameter(f"{_X}Custom-Attributes", 1024)
INFERENCE_ID = TextParameter(f"{_X}Inference-Id", 64, r"[!-~][ -~]*")
INPUT_LOCATION = TextParameter(f"{_X}InputLocation", 1024, r"s3://[^/]+/.+")
OUTPUT_EXTENSION = TextParameter(f"{_X}S3OutputPathExtension", 512, r"[\w!.*'()/-]+")
FILENAME = TextParameter(f"{_X}Filename", 32, r"[a-zA-Z0-9][\w-]*(\.[\w-]*)?")
INVOCATION_TIMEOUT = SecondsParameter(f"{_X}InvocationTimeoutSeconds", 1, 3600)
REQUEST_TTL = SecondsParameter(f"{_X}RequestTTLSeconds", 60, 21_600)
SOCKET_PATH = TextParameter(f"{_X}Model-Invocation-Path", 100, r"[\w.-]+(/[\w.-]+)*")
SOCKET_QUERY = TextParameter(f"{_X}Model-Query-String", 2048, rf"{_PAIR}(&{_PAIR})*")

_TYPE, _WRAPPED_TYPE = TextParameter("Content-Type", 1024), TextParameter(f"{_X}Content-Type", 1024)
_ACCEPT, _WRAPPED_ACCEPT = TextParameter("Accept", 1024), TextParameter(f"{_X}Accept", 1024)
_SESSION = TextParameter(f"{_X}Session-Id", 256, _NAME)

_TARGETS = (f"{_X}Inference-Component", f"{_X}Target-Model", f"{_X}Target-Container-Hostname")

# Each table maps an outgoing header to the parameter that fills it.
Table = Mapping[str, TextParameter]


def _same(*parameters: TextParameter) -> dict[str, TextParameter]:
    return {parameter.header: parameter for parameter in parameters}


REALTIME_REQUEST = _same(
    _TYPE, _ACCEPT, ATTRIBUTES, INFERENCE_ID, TextParameter(_SESSION.header, 256, f"NEW_SESSION|{_NAME}")
)
REALTIME_REPLY = _same(
    _TYPE, ATTRIBUTES, TextParameter(f"{_X}New-Session-Id", 256), TextParameter(f"{_X}Closed-Session-Id", 256)
)
STREAM_REQUEST = _same(_TYPE, ATTRIBUTES, INFERENCE_ID, _SESSION) | {"Accept": _WRAPPED_ACCEPT}
STREAM_REPLY = _same(ATTRIBUTES) | {_WRAPPED_TYPE.header: _TYPE}
ASYNC_REQUEST = _same(ATTRIBUTES, INFERENCE_ID) | {"Content-Type": _WRAPPED_TYPE, "Accept": _WRAPPED_ACCEPT}


def for_container(table: Table, headers: Mapping[str, str]) -> dict[str, str]:
    """Validates the caller's headers, and returns those that the container gets."""
    for target in _TARGETS:
        if target in headers:  # if it were ignored, a caller who names an adapter would get the base model
            raise ValidationError(f"{target} cannot be used: this endpoint has one container and no components.")
    return _select(table, headers, ValidationError)


def for_caller(table: Table, headers: Mapping[str, str]) -> dict[str, str]:
    """Validates the container's headers, and returns those that the caller gets."""
    return _select(table, headers, ModelError) | {"x-Amzn-Invoked-Production-Variant": "AllTraffic"}


def _select(table: Table, headers: Mapping[str, str], fault: type[ApiError]) -> dict[str, str]:
    return {name: value for name, parameter in table.items() if (value := parameter.read(headers, fault)) is not None}


async def read_body(request: Request, limit: int) -> bytes:
    """Returns the body, or raises if it is over the limit.

    It reads to the end even then, as a client that is cut off while it writes never sees the refusal.
    """
    body, size = bytearray(), 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= limit:
            body += chunk
    if size > limit:
        raise ValidationError(f"The request body has {size:,} bytes; the payload limit is {limit:,}.")
    return bytes(body)
