"""Parses S3 locations, creates clients and translates errors. boto3 is optional, and is imported only on use."""

import contextlib
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal

from omni_sm_serve.errors import OmniError, SettingsError, install_hint, quoted
from omni_sm_serve.logs import log

if TYPE_CHECKING:
    from boto3.session import Session
    from botocore.exceptions import ClientError
    from mypy_boto3_s3 import S3Client

SCHEME = "s3://"
# A conditional write or delete gets one of these codes if the object is not as it expected.
CHANGED = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
Verb = Literal["read", "write", "delete", "list"]

_URI = re.compile(rf"{SCHEME}([^/\s]+)(?:/(.*))?")
_PERMISSIONS = {
    "read": "s3:GetObject, and kms:Decrypt with a KMS key. Without s3:ListBucket, S3 says the same of a missing key",
    "write": "s3:PutObject, and kms:GenerateDataKey with a KMS key",
    "delete": "s3:DeleteObject",
    "list": "s3:ListBucket",
}
# A HEAD has only its status as a code. No IAM policy fixes the other 403s, such as that for a wrong key.
_DENIED = ("AccessDenied", "403")
_NAMES_ACTION = re.compile(r"\b(?:s3|kms)[\w-]*:[A-Z]\w+")
# AWS's words name the account, the role, the key and the policy, which are no business of an endpoint's callers.
_IDENTIFIER = re.compile(r"""\barn:[^\s"']*[^\s"'.,]|\b\d{12}\b""")
# These codes come with a 4xx, but a retry may succeed.
_TRANSIENT = re.compile(r"Throttl|TooMany|LimitExceeded|Token|Timeout|Conflict|Aborted|IncompleteBody|BadDigest")
_SESSION_LOCK = Lock()


class LocationError(OmniError):
    """The text is not of the form s3://BUCKET or s3://BUCKET/KEY."""


class TransferError(OmniError):
    """An object could not be read or written.

    `status` is what a server should answer: 400 if the location names no object, 403 or 404 if S3 said so, and
    otherwise 502. The message is for that server's callers, and has AWS's words for a refusal without their ARNs.
    `detail` has boto3's words in full, for whoever owns the credentials. `code` is S3's own, if it answered.
    """

    def __init__(self, message: str, status: int, detail: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.detail = detail

    def log_withheld(self) -> None:
        """Logs AWS's words in full, if the message leaves out a part of them."""
        if _IDENTIFIER.search(self.detail):
            log.warning("S3 refused a call. %s", self.detail)


class RefusedError(TransferError):
    """S3 refused the call and a retry will not help, as when a KMS key is disabled."""


def check_installed(settings: list[str]) -> None:
    """Raises if there are settings that need S3, and boto3 is not installed."""
    if settings and not find_spec("boto3"):
        raise SettingsError(f"{settings[0]} needs boto3. {install_hint('aws')}")


def split(uri: str) -> tuple[str, str]:
    """Returns the bucket and the key of an S3 URI. The key may be empty."""
    match = _URI.fullmatch(uri)
    if match is None:
        raise LocationError(f"{quoted(uri)} is not an S3 location, such as s3://my-bucket/prefix.")
    return match[1], match[2] or ""


def client(session: "Session | None" = None, **botocore_config: Any) -> "S3Client":
    """Returns a new S3 client. Threads may call this concurrently, and may share the client."""
    from boto3.session import Session
    from botocore.config import Config

    botocore_config.setdefault("retries", {"mode": "standard"})
    config = Config(**botocore_config)
    with _SESSION_LOCK:  # a session must not make clients in two threads at once
        session = session or Session(region_name=os.environ.get("AWS_REGION") or None)  # boto3 ignores that name
        made = session.client("s3", config=config)
        _ = made.exceptions  # its classes are made on first use, and racing threads would each get their own
    return made


@contextlib.contextmanager
def explained(verb: Verb, bucket: str, key: str) -> Iterator[None]:
    """Turns boto3's errors into a TransferError, and keeps the original as its `__cause__`."""
    from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

    location = f"{SCHEME}{bucket}/{key}"
    failed = f"Could not {verb} {quoted(location, 300)}"
    try:
        yield
    except ClientError as error:
        raise _answered(error, verb, failed) from error
    except ParamValidationError as error:
        raise TransferError(f"{failed}: that names no object.", 400, str(error)) from error
    except (BotoCoreError, ValueError) as error:  # ValueError: a malformed endpoint URL
        raise TransferError(f"{failed}: {error}", 502, str(error)) from error


def _answered(error: "ClientError", verb: Verb, failed: str) -> TransferError:
    """Returns the error for an answer of S3. It guesses at the missing right only if AWS names none."""
    code, words = error.response["Error"].get("Code"), (error.response["Error"].get("Message") or "").rstrip(".")
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    message, detail = f"{failed} ({code}).", str(error)
    is_final = 400 <= status < 500 and status not in (403, 404, 408, 429) and not _TRANSIENT.search(code or "")
    if words and (is_final or status == 403):
        message += f" S3 says: {_IDENTIFIER.sub('***', words)}."
    if code in _DENIED and not _NAMES_ACTION.search(words):
        advice = f" It takes {_PERMISSIONS[verb]}."
        message, detail = message + advice, f"{detail.rstrip('.')}.{advice}"
    if is_final:
        return RefusedError(message, 502, detail, code)
    return TransferError(message, status if status in (403, 404) else 502, detail, code)
