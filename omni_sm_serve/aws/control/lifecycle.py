"""Creating and removing an endpoint, with its configuration and model."""

import re
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from botocore import xform_name
from botocore.exceptions import BotoCoreError, ClientError

from omni_sm_serve.aws.control.deployment import Deployment
from omni_sm_serve.errors import CapacityError, DeploymentError
from omni_sm_serve.progress import Progress

if TYPE_CHECKING:
    from mypy_boto3_sagemaker import SageMakerClient

# In the order of removal. Each has the operations CreateKIND, DescribeKIND and DeleteKIND, which take KINDName.
_KINDS = {"Endpoint": "endpoint", "EndpointConfig": "endpoint configuration", "Model": "model"}
_CHANGING = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_NO_CAPACITY = re.compile(r"insufficient\s*(instance\s*)?capacity|unable to provision .*capacity", re.IGNORECASE)
_AWS_ERRORS = (BotoCoreError, ClientError)
_POLL_SECONDS = 10.0
# Beyond the sum of SageMaker's own limits for finding capacity, downloading and starting.
_PATIENCE_SECONDS = 4 * 3600.0


def delete_command(name: str, region: str) -> str:
    """Without the region, it would miss this endpoint, or remove another of the same name."""
    return f"omni-sm-serve delete {name} --region {region}"


class Resources:
    """The endpoint, configuration and model that have one name."""

    def __init__(self, client: "SageMakerClient", name: str, on_progress: Progress) -> None:
        self._client = client
        self._name = name
        self._report = on_progress

    def create(self, deployment: Deployment) -> None:
        self._check_name_is_free()
        ours: list[str] = []
        try:
            for operation, parameters in deployment.requests().items():
                self._create(operation.removeprefix("Create"), parameters, ours)
            self._check_in_service(self._settled_endpoint())
        except BaseException as error:
            self._undo(ours, error)
            if isinstance(error, _AWS_ERRORS):
                kind = CapacityError if _NO_CAPACITY.search(str(error)) else DeploymentError
                raise kind(f"Could not deploy {self._name}: {error}") from error
            raise

    def remove(self, kinds: Collection[str] = _KINDS) -> list[str]:
        """Returns what was there. While the endpoint stays, so does its configuration, as AWS advises."""
        removed = []
        try:
            for kind, label in _KINDS.items():
                if kind in kinds and (self._remove_endpoint() if kind == "Endpoint" else self._delete(kind)):
                    removed.append(label)
        except (*_AWS_ERRORS, DeploymentError) as error:
            raise DeploymentError(f"Could not remove the {label} {self._name}: {error}\n{self._leftovers}") from error
        return removed

    @property
    def _leftovers(self) -> str:
        return f"An endpoint that is left costs money. Run: {self._delete_command}"

    @property
    def _delete_command(self) -> str:
        return delete_command(self._name, self._client.meta.region_name)

    def _check_name_is_free(self) -> None:
        """So that cleaning up can never remove what was there before."""
        for kind, label in _KINDS.items():
            try:
                taken = self._call("Describe", kind) is not None
            except _AWS_ERRORS as error:
                raise DeploymentError(f"Could not deploy {self._name}: {error}") from error
            if taken:
                raise DeploymentError(
                    f"The {label} {self._name} already exists. Choose another name, or run: {self._delete_command}"
                )

    def _create(self, kind: str, parameters: dict[str, Any], ours: list[str]) -> None:
        self._report(f"Creating the {_KINDS[kind]} {self._name}")
        ours.append(kind)  # first, as a call that is interrupted or gets no answer may still take effect
        try:
            getattr(self._client, xform_name(f"Create{kind}"))(**parameters)
        except ClientError as error:
            metadata = error.response["ResponseMetadata"]
            if metadata["HTTPStatusCode"] < 500 and not metadata.get("RetryAttempts"):
                ours.pop()  # plainly refused: if the name is taken by now, it is by someone else
            raise

    def _check_in_service(self, endpoint: dict[str, Any] | None) -> None:
        if endpoint is None:
            raise DeploymentError(f"The endpoint {self._name} was deleted while it was being created.")
        if (status := endpoint["EndpointStatus"]) == "InService":
            return
        reason = endpoint.get("FailureReason") or f"Its status is {status}."
        if _NO_CAPACITY.search(reason):
            raise CapacityError(f"AWS has no capacity for {self._name} now: {reason}")
        raise DeploymentError(
            f"The endpoint {self._name} did not start: {reason}\n"
            f"The container's log stays in CloudWatch, in /aws/sagemaker/Endpoints/{self._name}."
        )

    def _undo(self, kinds: list[str], cause: BaseException) -> None:
        why = str(cause) or "The deployment was interrupted."
        try:
            if kinds:
                self._report(f"Removing what was created. {why}")
            self.remove(kinds)
        except KeyboardInterrupt:
            raise DeploymentError(f"{why}\nThe clean-up was interrupted. {self._leftovers}") from cause
        except DeploymentError as error:  # never a CapacityError, so that CI does not skip over a leak
            raise DeploymentError(f"{why}\n{error}") from cause

    def _remove_endpoint(self) -> bool:
        """SageMaker refuses to delete an endpoint that is changing."""
        if (endpoint := self._settled_endpoint()) is None:
            return False
        self._delete("Endpoint")
        if remains := self._settled_endpoint(also=endpoint["EndpointStatus"]):
            raise DeploymentError(remains.get("FailureReason") or f"Its status is {remains['EndpointStatus']}.")
        if (config := endpoint.get("EndpointConfigName", self._name)) != self._name:
            self._report(f"Leaving the configuration {config} and its models: deploy did not make them")
        return True

    def _settled_endpoint(self, also: str = "") -> dict[str, Any] | None:
        """Waits while the endpoint changes, or while its status is `also`, which reads may go on showing."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (endpoint := self._call("Describe", "Endpoint")) is not None:
            if (status := endpoint["EndpointStatus"]) not in (*_CHANGING, also):
                break
            if time.monotonic() > deadline:
                raise DeploymentError(f"The endpoint is still {status} after {_PATIENCE_SECONDS / 3600:g} hours.")
            also = also if status == also else ""
            self._report(f"Waiting for the endpoint {self._name}, which is {status}")
            time.sleep(_POLL_SECONDS)
        return endpoint

    def _delete(self, kind: str) -> bool:
        return self._call("Delete", kind) is not None

    def _call(self, verb: str, kind: str) -> dict[str, Any] | None:
        """None if there is no such thing. SageMaker has no error code of its own for that."""
        try:
            return dict(getattr(self._client, xform_name(verb + kind))(**{f"{kind}Name": self._name}))
        except ClientError as error:
            if error.response["Error"].get("Message", "").startswith("Could not find"):
                return None
            raise
