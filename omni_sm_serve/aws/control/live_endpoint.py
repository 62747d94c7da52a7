"""Reads the current state of an endpoint from AWS."""

from dataclasses import dataclass
from typing import Any, Self

from omni_sm_serve.aws.control import revisions
from omni_sm_serve.aws.control.account import Account, Description
from omni_sm_serve.aws.control.scaling import Bounds, Scaling
from omni_sm_serve.errors import DeploymentError


@dataclass(frozen=True)
class LiveEndpoint:
    """Holds AWS's descriptions of an endpoint. That of a deleted configuration or model is an empty dict."""

    endpoint: Description
    config: Description
    model: Description
    bounds: Bounds | None

    @classmethod
    def read(cls, account: Account, name: str, endpoint: Description | None) -> Self:
        if endpoint is None:
            raise DeploymentError(f"{account.region} has no endpoint named {name}.")
        config_name = endpoint.get("EndpointConfigName")
        config = config_name and account.describe("EndpointConfig", config_name)
        model = next((account.describe("Model", model) for model in revisions.models_of(config)), None)
        return cls(endpoint, config or {}, model or {}, Scaling(account, name).current())

    @property
    def container(self) -> Description:
        return dict(self.model.get("PrimaryContainer") or next(iter(self.model.get("Containers", ())), {}))

    @property
    def instance_types(self) -> list[str]:
        variants = self.config.get("ProductionVariants", ())
        pools = [pool for variant in variants for pool in variant.get("InstancePools") or [variant]]
        return [pool["InstanceType"] for pool in pools if "InstanceType" in pool]

    def instances(self, which: str) -> int:
        """Returns the instance count over all variants. `which` is "Current" or "Desired"."""
        return sum(variant.get(f"{which}InstanceCount", 0) for variant in self.endpoint.get("ProductionVariants", ()))

    def summary(self) -> dict[str, Any]:
        """Returns the facts that `status` prints.

        It shows no variable but the model's name, as they may hold secrets.
        """
        endpoint, variables = self.endpoint, self.container.get("Environment", {})
        results = self.config.get("AsyncInferenceConfig", {}).get("OutputConfig", {}).get("S3OutputPath")
        facts = {
            "status": endpoint["EndpointStatus"],
            "last failure": endpoint.get("FailureReason"),
            "changed": f"{endpoint['LastModifiedTime']:%F %T %Z}".strip(),
            "kind": self.config and (f"async, with results in {results}" if results else "realtime"),
            "instances": f"{self.instances('Current')} running, {self.instances('Desired')} wanted",
            "instance types": ", ".join(self.instance_types),
            "autoscaling": self.bounds and f"{self.bounds.least} to {self.bounds.most} instances",
            "image": self.container.get("Image"),
            "model": variables.get("SM_VLLM_MODEL") or variables.get("HF_MODEL_ID"),
            "model data": self.container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri"),
            "configuration": endpoint.get("EndpointConfigName"),
            "changing to": endpoint.get("PendingDeploymentSummary", {}).get("EndpointConfigName"),
        }
        return {name: value for name, value in facts.items() if value}
