"""Builds the API calls of an update, and names the configuration and model that it creates. It needs no boto3."""

import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from omni_sm_serve.aws.control.deployment import Deployment, tags_parameter


def update_calls(
    wanted: Deployment, instances: int | None = None, tags: Mapping[str, str] | None = None
) -> dict[str, dict[str, Any]]:
    """Returns the parameters of CreateModel, CreateEndpointConfig and UpdateEndpoint, in that order.

    An update needs a configuration and a model with a new name. That name ends in the time, so that names sort by age.
    """
    model, config, _ = wanted.requests().values()
    name = f"{revision_prefix(wanted.name)}{datetime.now(UTC):%y%m%d%H%M%S%f}"[:-3]
    (variant,) = config["ProductionVariants"]
    model["ModelName"] = variant["ModelName"] = config["EndpointConfigName"] = name
    if instances is not None:
        instances = max(instances, wanted.min_instances or 1)
        variant["InitialInstanceCount"] = min(instances, wanted.max_instances or instances)
    change = {"EndpointName": wanted.name, "EndpointConfigName": name}
    tagged = tags_parameter(tags or {})
    return {"CreateModel": model | tagged, "CreateEndpointConfig": config | tagged, "UpdateEndpoint": change}


def revision_prefix(endpoint: str) -> str:
    """Returns the start of the names that updates give to this endpoint's configurations and models."""
    return f"{endpoint[:40]}-{hashlib.sha256(endpoint.encode()).hexdigest()[:6]}-"


def is_ours(endpoint: str, name: str) -> bool:
    """Returns whether `name` is one that `deploy` gives to a configuration or model of the endpoint."""
    return name == endpoint or bool(re.fullmatch(rf"{revision_prefix(endpoint)}\d{{15}}", name))
