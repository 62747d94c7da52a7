"""The errors that cross module boundaries. A few more, used inside one folder, derive from these there.

OmniError
├── StartupError             the server cannot, or can no longer, do its job
│   └── SettingsError
├── RequestError             one request is refused; each subclass has its HTTP status
├── InvocationError          the caller's side: a call gave no result
│   ├── InvocationTimeoutError
│   └── UndeliveredError
└── DeploymentError          an endpoint could not be created, changed or removed
    └── CapacityError
"""


class OmniError(Exception):
    """The message is meant for the user and says what to change."""


class StartupError(OmniError):
    pass


class SettingsError(StartupError):
    pass


class RequestError(OmniError):
    """The message is logged as well as sent, so it names fields and never quotes prompts or media."""

    status = 500

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class BadRequestError(RequestError):
    status = 400


class UnauthorizedError(RequestError):
    status = 401


class ForbiddenError(RequestError):
    status = 403


class NotFoundError(RequestError):
    status = 404


class MethodNotAllowedError(RequestError):
    status = 405


class UploadTimeoutError(RequestError):
    status = 408


class IdleError(RequestError):
    status = 408


class ConflictError(RequestError):
    status = 409


class TooLargeError(RequestError):
    status = 413


class UnsupportedEncodingError(RequestError):
    status = 415


class QueueFullError(RequestError):
    status = 429


class CallerLeftError(RequestError):
    """Only ever logged: nobody is there to read it. 499 is nginx's convention."""

    status = 499

    def __init__(self, message: str = "The caller disconnected before the reply was complete.") -> None:
        super().__init__(message)


class BadGatewayError(RequestError):
    status = 502


class StoreError(BadGatewayError):
    """OMNI_SM_STORE failed. A write may have taken effect all the same."""


class BucketRefusalError(BadGatewayError):
    """S3 refuses a caller's location, and will again."""


class UnavailableError(RequestError):
    status = 503


class DeadlineError(RequestError):
    status = 504


class EngineError(RequestError):
    """The engine's own refusal. Unlike the others it is never logged, as its message may quote the request."""

    def __init__(self, status: int, message: str, kind: str | None, param: str | None) -> None:
        super().__init__(message, param=param)
        self.status = status
        self.kind = kind


class InvocationError(OmniError):
    """`status` is the container's HTTP status or WebSocket close code, or None if the container gave none.

    `body` is the container's error as it came, where there is one.
    """

    def __init__(self, message: str, *, status: int | None = None, body: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.body = body


class UndeliveredError(InvocationError):
    """The request reached no container. `aws_status` is that of AWS's refusal, if any; 429 means to try later."""

    def __init__(self, message: str, *, aws_status: int | None = None) -> None:
        super().__init__(message)
        self.aws_status = aws_status


class InvocationTimeoutError(InvocationError):
    """The request was not sent again, and the engine may still be working on it."""


class DeploymentError(OmniError):
    pass


class CapacityError(DeploymentError):
    """AWS has none of the instance types free. The same deployment may work later."""


def quoted(text: object, limit: int = 80) -> str:
    """A caller's value, made safe and short enough for a message."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def install_hint(extra: str) -> str:
    """Names the extra's own packages. That holds for a clone, a wheel and git, and asks no index for this project."""
    from importlib.metadata import distributions

    listed = [line for found in distributions(name="omni-sm-serve") for line in found.requires or ()]
    endings = (f"; extra == '{extra}'", f" and extra == '{extra}'")
    wanted = [line.removesuffix(ending) for line in listed for ending in endings if line.endswith(ending)]
    arguments = " ".join(f'"{name}"' for name in dict.fromkeys(wanted or [f".[{extra}]"]))
    return f"In this environment, run: pip install {arguments}"
