"""Wraps the AWS calls that manage an endpoint, for one region of one account."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any

from boto3.session import Session
from botocore import xform_name
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from omni_sm_serve.aws import sdk
from omni_sm_serve.errors import DeploymentError
from omni_sm_serve.progress import Progress

AWS_ERRORS = (BotoCoreError, ClientError)
# Lists the resources in order of removal. Each has CreateKIND, DescribeKIND and DeleteKIND, which take KINDName.
KINDS = {"Endpoint": "endpoint", "EndpointConfig": "endpoint configuration", "Model": "model"}
POLL_SECONDS = 10.0
# Reads are eventually consistent: SageMaker may not find a new resource for this many polls.
LAG_POLLS = 12

_CHANGING = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
# This exceeds the sum of SageMaker's own limits for finding capacity, downloading and starting.
_MAX_WAIT_SECONDS = 4 * 3600.0

# One throttled or lost poll must not undo a deployment.
_PATIENT = Config(retries={"mode": "standard", "total_max_attempts": 10})
_HASTY = Config(retries={"mode": "standard", "total_max_attempts": 2}, connect_timeout=3, read_timeout=10)
# IAM takes about 10 s to tell SageMaker of a new role.
_NEW_ROLE = re.compile("Could not assume role|execution role ARN is invalid")
_MISSING = re.compile(r"Could not find (?!model data)")

Description = dict[str, Any]


class Account:
    """Holds the boto3 clients of one region, and the callback that reports progress."""

    def __init__(self, session: Session, report: Progress) -> None:
        self.region = session.region_name
        self.report = report
        self._session = session
        self._clients: dict[tuple[str, bool], Any] = {}

    def client(self, service: str, *, patient: bool = True) -> Any:
        """Returns a client. One that is not patient gives up in seconds, for calls that a command can do without."""
        if (service, patient) not in self._clients:
            with sdk.configuring():
                client = self._session.client(service, config=_PATIENT if patient else _HASTY)  # type: ignore[call-overload]
            self._clients[service, patient] = client
        return self._clients[service, patient]

    def as_input(self, operation: str, description: Description) -> Description:
        """Returns the members of a description that the operation takes."""
        members = self.client("sagemaker").meta.service_model.operation_model(operation).input_shape.members
        return {name: value for name, value in description.items() if name in members}

    def describe(self, kind: str, name: str) -> Description | None:
        return self._unless_missing(f"Describe{kind}", {f"{kind}Name": name})

    def delete(self, kind: str, name: str) -> bool:
        return self._unless_missing(f"Delete{kind}", {f"{kind}Name": name}) is not None

    def names(self, kind: str, **filters: str) -> list[str]:
        pages = self.client("sagemaker").get_paginator(xform_name(f"List{kind}s")).paginate(**filters)
        return [item[f"{kind}Name"] for page in pages for item in page[f"{kind}s"]]

    def call_once_found(self, operation: str, parameters: dict[str, Any]) -> None:
        """Calls an operation that names a new resource, and retries while SageMaker does not find that resource."""
        for _ in range(LAG_POLLS):
            try:
                if self._unless_missing(operation, parameters) is not None:
                    return
            except ClientError as error:
                if not _NEW_ROLE.search(str(error)):
                    raise
            self.report(f"Waiting for SageMaker to find what {operation} needs")
            pause()
        getattr(self.client("sagemaker"), xform_name(operation))(**parameters)

    def wait_until_stable(
        self, name: str, *, leaving: Description | None = None, is_new: bool = False
    ) -> Description | None:
        """Waits until the endpoint stops changing, and returns its description, or None if it does not exist.

        Reads may lag. They may still show `leaving`, the description from before a change, or miss a new endpoint.
        """
        deadline, misses = time.monotonic() + _MAX_WAIT_SECONDS, LAG_POLLS if is_new else 0
        while (endpoint := self.describe("Endpoint", name)) or misses:
            misses = 0 if endpoint else misses - 1
            status = endpoint["EndpointStatus"] if endpoint else "not listed yet"
            if endpoint and status not in _CHANGING and _state(endpoint) != _state(leaving):
                break
            if time.monotonic() > deadline:
                raise DeploymentError(f"The endpoint is still {status} after {_MAX_WAIT_SECONDS / 3600:g} hours.")
            leaving = None if status in _CHANGING else leaving
            self.report(f"Waiting for the endpoint {name}, which is {status}")
            pause()
        return endpoint

    def wait_until_gone(self, kind: str, name: str) -> None:
        """Waits for a deletion, and raises if the resource does not begin to go, or stays."""
        deadline, polls_not_deleting = time.monotonic() + _MAX_WAIT_SECONDS, 0
        while found := self.describe(kind, name):
            if (status := found[f"{kind}Status"]) != "Deleting":
                polls_not_deleting += 1
            if polls_not_deleting == LAG_POLLS or time.monotonic() > deadline:
                raise DeploymentError(f"{name} is still {status}. {found.get('FailureReason', '')}".strip())
            pause()

    def _unless_missing(self, operation: str, parameters: dict[str, Any]) -> Description | None:
        """Returns the response, or None for a missing resource, which SageMaker reveals only in its message."""
        try:
            return dict(getattr(self.client("sagemaker"), xform_name(operation))(**parameters))
        except ClientError as error:
            if _MISSING.match(error.response["Error"].get("Message", "")):
                return None
            raise


def pause() -> None:
    time.sleep(POLL_SECONDS)


def _state(endpoint: Description | None) -> list[object] | None:
    return (
        [endpoint.get(key) for key in ("EndpointStatus", "EndpointConfigName", "LastModifiedTime")]
        if endpoint
        else None
    )


def is_denied(error: Exception) -> bool:
    return isinstance(error, ClientError) and error.response["Error"].get("Code", "").startswith("AccessDenied")


@contextlib.contextmanager
def as_deployment_error(action: str) -> Iterator[None]:
    """Turns boto3's errors into a DeploymentError that names `action`."""
    try:
        yield
    except AWS_ERRORS as error:
        raise DeploymentError(f"Could not {action}: {error}") from error
