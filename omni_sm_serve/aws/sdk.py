"""Opens boto3 sessions. boto3 is an optional dependency, so it is imported on use."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from omni_sm_serve.errors import OmniError, install_hint, quoted

if TYPE_CHECKING:
    from boto3.session import Session

# SageMaker allows an asynchronous call this long, and no other call longer.
LONGEST_CALL_SECONDS = 3600


def open_session(region: str | None) -> "Session":
    try:
        from boto3.session import Session
    except ImportError:
        raise OmniError(f"Calling AWS needs boto3. {install_hint('aws')}") from None
    with configuring():
        # The AWS CLI reads AWS_REGION first, and boto3 not at all.
        session = Session(region_name=region or os.environ.get("AWS_REGION") or None)
    if not session.region_name:
        raise OmniError("No AWS region is configured. Pass --region, or set AWS_REGION.")
    if not re.fullmatch(r"[a-z]+(-[a-z0-9]+)+", session.region_name):
        raise OmniError(f"{quoted(session.region_name)} is not an AWS region, such as us-west-2.")
    return session


@contextlib.contextmanager
def configuring() -> Iterator[None]:
    """Turns a bad AWS configuration into an OmniError.

    Use it around the creation of a session or a client, which is when boto3 reads profiles, keys and URLs.
    """
    from botocore.exceptions import BotoCoreError

    try:
        yield
    except (BotoCoreError, ValueError) as error:  # ValueError: a malformed AWS_ENDPOINT_URL
        raise OmniError(f"The AWS configuration cannot be used: {error}") from error


def is_endpoint_name(name: str) -> bool:
    return len(name) <= 63 and bool(re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?", name))
