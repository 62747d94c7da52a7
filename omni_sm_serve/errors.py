"""Defines the errors that cross module boundaries. An error that only one package uses is defined there.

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
    """All our errors derive from this. The message is meant for the user, and says what to change."""


class StartupError(OmniError):
    """The server cannot start, or cannot go on serving."""


class SettingsError(StartupError):
    """A setting has a value that cannot be used."""


class RequestError(OmniError):
    """One request is refused with `status`.

    The message is logged as well as sent, so it names fields and never quotes prompts or media.
    """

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
    """A WebSocket was idle for too long."""

    status = 408


class ConflictError(RequestError):
    status = 409


class TooLargeError(RequestError):
    status = 413


class UnsupportedEncodingError(RequestError):
    status = 415


class QueueFullError(RequestError):
    status = 429


class TooManyJobsError(QueueFullError):
    def __init__(self, cap: int) -> None:
        super().__init__(f"{cap} video jobs are open (OMNI_SM_MAX_QUEUE). Retry when some are done.")


class UnexpectedError(RequestError):
    def __init__(self) -> None:
        super().__init__("The gateway failed unexpectedly. Its log has the traceback.")


class CallerLeftError(RequestError):
    """The caller disconnected, so this error is only logged. 499 is nginx's convention."""

    status = 499

    def __init__(self, message: str = "The caller disconnected before the reply was complete.") -> None:
        super().__init__(message)


class BadGatewayError(RequestError):
    status = 502


class IncompleteReplyError(BadGatewayError):
    def __init__(self) -> None:
        super().__init__("The engine stopped before its reply was complete. Its log may say why.")


class StoreError(BadGatewayError):
    """A call to OMNI_SM_STORE failed. A failed write may still have taken effect."""


class BucketRefusalError(BadGatewayError):
    """S3 refuses a call, and a retry will not help."""


class StoreRefusalError(StoreError, BucketRefusalError):
    """The store's bucket refuses a call, and a retry will not help."""


class UnavailableError(RequestError):
    status = 503


class DeadlineError(RequestError):
    status = 504


class EngineError(RequestError):
    """The engine refused the request. Unlike the others this is never logged, as its message may quote the request."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message, param=param)
        self.status = status


class InvocationError(OmniError):
    """A call to an endpoint or a container gave no result.

    `status` is the container's HTTP status or WebSocket close code, or None if the container gave none. `body` is the
    container's error body, if there is one.
    """

    def __init__(self, message: str, *, status: int | None = None, body: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.body = body


class UndeliveredError(InvocationError):
    """The request reached no container. `aws_status` is AWS's HTTP status, if any; 429 means to retry later."""

    def __init__(self, message: str, *, aws_status: int | None = None) -> None:
        super().__init__(message)
        self.aws_status = aws_status


class InvocationTimeoutError(InvocationError):
    """The call timed out. The request was not sent again, and the engine may still be working on it."""


class DeploymentError(OmniError):
    """An endpoint could not be created, changed or removed."""


class CapacityError(DeploymentError):
    """AWS has none of the instance types free. The same deployment may work later."""


def quoted(text: object, limit: int = 80) -> str:
    """Returns a caller's value quoted, escaped and truncated, so that it is safe in a message."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def install_hint(extra: str) -> str:
    """Returns the pip command that installs an extra.

    It names the extra's own packages, so it works whether this project came from a clone, a wheel or git, and it asks
    no index for this project.
    """
    from importlib.metadata import distributions

    listed = [line for found in distributions(name="omni-sm-serve") for line in found.requires or ()]
    endings = (f"; extra == '{extra}'", f" and extra == '{extra}'")
    wanted = [line.removesuffix(ending) for line in listed for ending in endings if line.endswith(ending)]
    arguments = " ".join(f'"{name}"' for name in dict.fromkeys(wanted or [f".[{extra}]"]))
    return f"In this environment, run: pip install {arguments}"
