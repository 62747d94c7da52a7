"""Creates and removes an endpoint, with its configuration, model and autoscaling."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any

from botocore.exceptions import ClientError

from omni_sm_serve.aws import features
from omni_sm_serve.aws.control import canary, components, container_log, revisions
from omni_sm_serve.aws.control.account import AWS_ERRORS, KINDS, Account, Description, as_deployment_error
from omni_sm_serve.aws.control.calls import log_group
from omni_sm_serve.aws.control.deployment import Deployment
from omni_sm_serve.aws.control.image import check_image
from omni_sm_serve.aws.control.scaling import Scaling
from omni_sm_serve.aws.control.scaling_calls import scaling_calls
from omni_sm_serve.errors import CapacityError, DeploymentError

_NO_CAPACITY = re.compile(r"insufficient\s*(instance\s*)?capacity|unable to provision .*capacity", re.IGNORECASE)
# SageMaker often says no more than this when it finds no instance.
_VAGUE = "Request to service failed"
_QUOTA_HINT = (
    "The quota is named `TYPE for endpoint usage`. Every type in --instance-type needs it, and an update needs it for "
    "the old instances and the new."
)


def delete_command(name: str, region: str) -> str:
    """Returns the command that deletes the endpoint. Without the region it could remove another of the same name."""
    return f"omni-sm-serve delete {name} --region {region}"


class EndpointResources:
    """Manages the resources of one endpoint, and removes those that it created if a deployment fails."""

    def __init__(self, account: Account, name: str) -> None:
        self.account = account
        self.name = name
        self.scaling = Scaling(account, name)
        self._began = time.time()
        # Maps each kind of resource that this command has created, or may have created, to its name.
        self.made: dict[str, str] = {}
        self._is_unseen = False

    def create(self, wanted: Deployment) -> None:
        if len(wanted.types) > 1:
            features.POOLS.require()
        self._check_name_is_free()
        check_image(self.account, wanted.image)
        with self.undoing_on_failure():
            for operation, parameters in wanted.requests(self.account.region).items():
                self.make(operation.removeprefix("Create"), parameters)
            self._is_unseen = True
            endpoint = self.account.wait_until_stable(self.name, is_new=True)
            self._is_unseen = endpoint is None
            if endpoint is None:
                raise DeploymentError(f"The endpoint {self.name} was created, but SageMaker does not find it.")
            if endpoint["EndpointStatus"] != "InService":
                raise self.failure("did not start", endpoint)
            if calls := scaling_calls(wanted):
                self.made["Scaling"] = self.name
                self.scaling.apply(calls)

    def remove(self) -> list[str]:
        """Removes the resources, and returns the kinds that existed.

        The configuration goes only after the endpoint has gone, as AWS advises.
        """
        removed, names, scaling_error = [], set(), None
        try:
            if (scaling := self.scaling.current(patient=False)) and scaling.target:
                self.account.report("Removing autoscaling")
                self.scaling.remove()
                removed.append("autoscaling")
        except AWS_ERRORS as error:  # go on, as the endpoint is what costs money
            scaling_error = error
        with self._removing():
            if endpoint := self._remove_endpoint():
                removed.append(KINDS["Endpoint"])
                if revisions.is_ours(self.name, config := endpoint.get("EndpointConfigName", self.name)):
                    names.add(config)
                else:
                    self.account.report(f"Leaving the configuration {config} and its models: deploy did not make them")
            names |= revisions.all_names(self.account, self.name)
            removed += revisions.remove_unused(self.account, names)
        if names != {self.name}:  # so it has had an update, which may have been an interrupted canary
            self.remove_alarms()
        if scaling_error:
            raise DeploymentError(f"The endpoint {self.name} is gone, but its autoscaling may be left: {scaling_error}")
        return removed

    def remove_alarms(self) -> None:
        """Deletes a canary's alarms, if the caller may. One who may not has not made any."""
        with contextlib.suppress(*AWS_ERRORS):
            self.account.client("cloudwatch", patient=False).delete_alarms(AlarmNames=canary.alarm_names(self.name))

    def make(self, kind: str, parameters: dict[str, Any]) -> None:
        self.account.report(f"Creating the {KINDS[kind]} {parameters[f'{kind}Name']}")
        # Record it first, as a call that is interrupted or gets no answer may still take effect.
        self.made[kind] = parameters[f"{kind}Name"]
        try:
            self.account.call_once_found(f"Create{kind}", parameters)
        except ClientError as error:
            if was_rejected(error):  # any resource of this name is then someone else's
                del self.made[kind]
            raise

    def failure(self, what: str, endpoint: Description) -> DeploymentError:
        """Returns the error for an endpoint that did not start or update, with the end of its log if that can help."""
        reason = endpoint.get("FailureReason") or f"Its status is {endpoint['EndpointStatus']}."
        is_clean = endpoint["EndpointStatus"] != "UpdateRollbackFailed"
        if is_clean and _NO_CAPACITY.search(reason):
            return CapacityError(f"AWS has no capacity for {self.name} now: {reason}")
        log = container_log.log_tail(self.account, self.name, self._began)
        if is_clean and log is None and _VAGUE in reason:
            return CapacityError(
                f"AWS probably has no capacity for {self.name} now, as no container has started: {reason} Try more "
                "instance types, or another region."
            )
        log = log or f"No container has written to {log_group(self.name)}."
        return DeploymentError(f"The endpoint {self.name} {what}: {reason}\n{log}")

    @contextlib.contextmanager
    def undoing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._undo(error)
            if isinstance(error, AWS_ERRORS):
                kind = CapacityError if _NO_CAPACITY.search(str(error)) else DeploymentError
                hint = f"\n{_QUOTA_HINT}" if "ResourceLimitExceeded" in str(error) else ""
                raise kind(f"Could not deploy {self.name}: {error}{hint}") from error
            raise

    @property
    def _cleanup_hint(self) -> str:
        return f"An endpoint that is left costs money. Run: {delete_command(self.name, self.account.region)}"

    @contextlib.contextmanager
    def _removing(self) -> Iterator[None]:
        try:
            yield
        except (*AWS_ERRORS, DeploymentError) as error:
            raise DeploymentError(f"Could not remove {self.name}: {error}\n{self._cleanup_hint}") from error

    def _check_name_is_free(self) -> None:
        """Raises if a resource has this name already, so that a clean-up never removes what existed before."""
        for kind, label in KINDS.items():
            with as_deployment_error(f"deploy {self.name}"):
                taken = self.account.describe(kind, self.name)
            if taken:
                choice = "Add --update, choose" if kind == "Endpoint" else "Choose"
                command = delete_command(self.name, self.account.region)
                raise DeploymentError(
                    f"The {label} {self.name} already exists. {choice} another name, or run: {command}"
                )

    def _undo(self, cause: BaseException) -> None:
        why = str(cause) or "The deployment was interrupted."
        if self.made:
            self.account.report(f"Removing what was created. {why.splitlines()[0]}")
        try:
            if "Alarms" in self.made:
                self.remove_alarms()
            if "Endpoint" in self.made:
                with self._removing():
                    self._undo_endpoint()
            with as_deployment_error("remove what was created"):
                for kind in ("EndpointConfig", "Model"):
                    if kind in self.made:
                        self.account.delete(kind, self.made[kind])
        except KeyboardInterrupt:
            advice = self._cleanup_hint if "Endpoint" in self.made else ""
            raise DeploymentError(f"{why}\nThe clean-up was interrupted. {advice}") from cause
        except DeploymentError as error:  # never a CapacityError, so that CI does not skip over a leak
            raise DeploymentError(f"{why}\n{error}") from cause

    def _undo_endpoint(self) -> None:
        if "Scaling" in self.made:
            with contextlib.suppress(*AWS_ERRORS):  # go on, as the endpoint is what costs money
                self.scaling.remove()
        if not self._remove_endpoint(is_new=True) and self._is_unseen:
            raise DeploymentError("SageMaker accepted the endpoint but has not listed it yet, so it may still appear.")

    def _remove_endpoint(self, *, is_new: bool = False) -> Description | None:
        """Deletes the endpoint and returns its last description.

        It waits first, as SageMaker refuses to delete an endpoint that is changing.
        """
        if (endpoint := self.account.wait_until_stable(self.name, is_new=is_new)) is None:
            return None
        if not is_new and (config := endpoint.get("EndpointConfigName")):
            hosted = components.components_of(self.account, self.name, self.account.describe("EndpointConfig", config))
            components.remove(self.account, hosted)
        self.account.delete("Endpoint", self.name)
        if remains := self.account.wait_until_stable(self.name, leaving=endpoint):
            raise DeploymentError(remains.get("FailureReason") or f"Its status is {remains['EndpointStatus']}.")
        return endpoint


def was_rejected(error: ClientError) -> bool:
    """Returns whether the call certainly had no effect: AWS refused its first attempt with a client error."""
    metadata = error.response["ResponseMetadata"]
    return metadata["HTTPStatusCode"] < 500 and not metadata.get("RetryAttempts")
