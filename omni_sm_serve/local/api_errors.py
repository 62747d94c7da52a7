"""The runtime API's errors. AWS's clients choose the exception by its name, so these have AWS's names."""

from typing import Self

from starlette.responses import JSONResponse

from omni_sm_serve.errors import OmniError
from omni_sm_serve.local import eventstream
from omni_sm_serve.local.limits import ERROR_CHARACTERS


class ApiError(OmniError):
    status = 400

    def __init__(self, message: str, **members: str | int) -> None:
        super().__init__(message)
        self.members = {"Message": message[:ERROR_CHARACTERS], **members}

    def response(self) -> JSONResponse:
        return JSONResponse(self.members, self.status, {"x-amzn-ErrorType": type(self).__name__})


class ValidationError(ApiError):
    pass


class InputValidationError(ApiError):
    """The bidirectional operation's name for a ValidationError."""


class UnknownOperationException(ApiError):
    status = 404


class ModelError(ApiError):
    status = 424

    def __init__(self, message: str, status: int = 0, body: str = "") -> None:
        """Status 0 stands for a container that gave no usable reply."""
        super().__init__(message, OriginalStatusCode=status, OriginalMessage=(body or message)[:ERROR_CHARACTERS])

    @classmethod
    def from_reply(cls, status: int, body: bytes) -> Self:
        text = body.decode(errors="replace")
        side = "client" if status < 500 else "server"
        return cls(f'Received {side} error ({status}) from primary with message "{text}".', status, text)


class ModelStreamError(ApiError):
    """Comes after the status line, so it travels as the stream's last event."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message, ErrorCode=code)

    def event(self) -> bytes:
        return eventstream.exception(type(self).__name__, self.members)
