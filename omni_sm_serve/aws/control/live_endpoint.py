"""Reads the current state of an endpoint from AWS."""

from dataclasses import dataclass
from typing import Any, Self

from omni_sm_serve.aws.control import revisions
from omni_sm_serve.aws.control.account import AWS_ERRORS, Account, Description
from omni_sm_serve.aws.control.merge import instance_types
from omni_sm_serve.aws.control.scaling import Scaling
from omni_sm_serve.errors import DeploymentError


@dataclass(frozen=True)
class LiveEndpoint:
    """Holds AWS's descriptions of an endpoint. That of a deleted configuration or model is an empty dict."""

    endpoint: Description
    config: Description
    model: Description

    @classmethod
    def read(cls, account: Account, name: str, endpoint: Description | None) -> Self:
        if endpoint is None:
            raise DeploymentError(f"{account.region} has no endpoint named {name}.")
        return cls(endpoint, *revisions.describe(account, endpoint.get("EndpointConfigName")))

    @property
    def container(self) -> Description:
        return dict(self.model.get("PrimaryContainer") or next(iter(self.model.get("Containers", ())), {}))

    @property
    def instance_types(self) -> list[str]:
        return [kind for variant in self.config.get("ProductionVariants", ()) for kind in instance_types(variant)]

    @property
    def running_image(self) -> str | None:
        """Returns the image by its digest, as its tag may have been given to another since."""
        variants = self.endpoint.get("ProductionVariants", ())
        return next((it.get("ResolvedImage") for variant in variants for it in variant.get("DeployedImages", ())), None)

    def instances(self, which: str) -> int:
        """Returns the instance count over all variants. `which` is "Current" or "Desired"."""
        return sum(variant.get(f"{which}InstanceCount", 0) for variant in self.endpoint.get("ProductionVariants", ()))

    def summary(self, account: Account) -> dict[str, Any]:
        """Returns the facts that `status` prints.

        It shows no variable but the model's name, as they may hold secrets.
        """
        endpoint, variables = self.endpoint, self.container.get("Environment", {})
        results = self.config.get("AsyncInferenceConfig", {}).get("OutputConfig", {}).get("S3OutputPath")
        previous = revisions.Previous.noted_in(variables)
        facts = {
            "status": endpoint["EndpointStatus"],
            "last failure": endpoint.get("FailureReason"),
            "changed": f"{endpoint['LastModifiedTime']:%F %T %Z}".strip(),
            "kind": self.config and (f"async, with results in {results}" if results else "realtime"),
            "instances": f"{self.instances('Current')} running, {self.instances('Desired')} wanted",
            "instance types": ", ".join(self.instance_types),
            "autoscaling": self._autoscaling(account),
            "image": self.container.get("Image"),
            "model": variables.get("SM_VLLM_MODEL") or variables.get("HF_MODEL_ID"),
            "model data": self.container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri"),
            "configuration": endpoint.get("EndpointConfigName"),
            "changing to": endpoint.get("PendingDeploymentSummary", {}).get("EndpointConfigName"),
            "rolls back to": previous and previous.config,
        }
        return {name: value for name, value in facts.items() if value}

    def _autoscaling(self, account: Account) -> str | None:
        try:
            scaling = Scaling(account, self.endpoint["EndpointName"]).current(patient=False)
        except AWS_ERRORS as error:  # a private network may have a way to SageMaker alone
            return f"unknown. {error}"
        if scaling is None:
            return None
        target = f", with a target of {scaling.target:g}" if scaling.target else ""
        return f"{scaling.least} to {scaling.most} instances{target}"
