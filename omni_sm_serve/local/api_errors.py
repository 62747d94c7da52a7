"""Defines the runtime API's errors. They have AWS's names, as AWS's clients choose the exception by its name."""

from typing import Self

from starlette.responses import JSONResponse

from omni_sm_serve.errors import OmniError
from omni_sm_serve.local import eventstream
from omni_sm_serve.local.limits import ERROR_CHARACTERS


class ApiError(OmniError):
    """The API refuses a call. `members` become the JSON body of the response."""

    status = 400

    def __init__(self, message: str, **members: str | int) -> None:
        super().__init__(message)
        self.members = {"Message": message[:ERROR_CHARACTERS], **members}

    def response(self) -> JSONResponse:
        return JSONResponse(self.members, self.status, {"x-amzn-ErrorType": type(self).__name__})


class ValidationError(ApiError):
    pass


class InputValidationError(ApiError):
    """The bidirectional operation uses this name for a ValidationError."""


class UnknownOperationException(ApiError):
    status = 404


class ModelError(ApiError):
    """The container answered with an error, or gave no usable reply."""

    status = 424

    def __init__(self, message: str, status: int = 0, body: str = "") -> None:
        """Takes the container's status and body. Status 0 means that it gave no usable reply."""
        super().__init__(message, OriginalStatusCode=status, OriginalMessage=(body or message)[:ERROR_CHARACTERS])

    @classmethod
    def from_reply(cls, status: int, body: bytes) -> Self:
        text = body.decode(errors="replace")
        side = "client" if status < 500 else "server"
        return cls(f'Received {side} error ({status}) from primary with message "{text}".', status, text)


class ModelStreamError(ApiError):
    """A stream failed after its status line was sent, so the error travels as its last event."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message, ErrorCode=code)

    def event(self) -> bytes:
        return eventstream.exception(type(self).__name__, self.members)
