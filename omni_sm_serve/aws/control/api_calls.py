"""The parameters of the SageMaker calls that create or update a deployment."""

import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omni_sm_serve.aws.control.deployment import Deployment

VARIANT = "AllTraffic"

_CUDA_13_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"
_CAPACITY_SEARCH_SECONDS = 1800


def api_calls(wanted: "Deployment", variables: dict[str, str], concurrency: int) -> dict[str, dict[str, Any]]:
    tags = _tagged(wanted.tags)
    vpc = _given(Subnets=list(wanted.subnets), SecurityGroupIds=list(wanted.security_groups))
    container = _given(Image=wanted.image, Environment=variables, ModelDataSource=_artifact(wanted.model_data))
    return {
        "CreateModel": {
            "ModelName": wanted.name,
            "ExecutionRoleArn": wanted.role,
            "PrimaryContainer": container,
            **_given(VpcConfig=vpc, EnableNetworkIsolation=wanted.network_isolation),
            **tags,
        },
        "CreateEndpointConfig": {
            "EndpointConfigName": wanted.name,
            "ProductionVariants": [_variant(wanted)],
            **_given(AsyncInferenceConfig=_async_config(wanted, concurrency), KmsKeyId=wanted.kms_key),
            **tags,
        },
        "CreateEndpoint": {"EndpointName": wanted.name, "EndpointConfigName": wanted.name, **tags},
    }


def update_calls(
    wanted: "Deployment", instances: int | None = None, tags: Mapping[str, str] | None = None
) -> dict[str, dict[str, Any]]:
    """An update needs a configuration and a model of another name. These names sort by their time."""
    model, config, _ = wanted.requests().values()
    name = f"{revision_prefix(wanted.name)}{datetime.now(UTC):%y%m%d%H%M%S%f}"[:-3]
    (variant,) = config["ProductionVariants"]
    model["ModelName"] = variant["ModelName"] = config["EndpointConfigName"] = name
    if instances is not None:
        instances = max(instances, wanted.min_instances or 1)
        variant["InitialInstanceCount"] = min(instances, wanted.max_instances or instances)
    change = {"EndpointName": wanted.name, "EndpointConfigName": name}
    tagged = _tagged(tags or {})
    return {"CreateModel": model | tagged, "CreateEndpointConfig": config | tagged, "UpdateEndpoint": change}


def revision_prefix(endpoint: str) -> str:
    return f"{endpoint[:40]}-{hashlib.sha256(endpoint.encode()).hexdigest()[:6]}-"


def is_ours(endpoint: str, name: str) -> bool:
    """Whether `deploy` gives that name to a configuration or model of the endpoint."""
    return name == endpoint or bool(re.fullmatch(rf"{revision_prefix(endpoint)}\d{{15}}", name))


def _given(**members: Any) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value}


def _tagged(tags: Mapping[str, str]) -> dict[str, Any]:
    return _given(Tags=[{"Key": key, "Value": value} for key, value in tags.items()])


def _artifact(location: str | None) -> dict[str, Any] | None:
    if not location:
        return None
    if location.endswith((".tar.gz", ".tgz")):
        return {"S3DataSource": {"S3Uri": location, "S3DataType": "S3Object", "CompressionType": "Gzip"}}
    return {"S3DataSource": {"S3Uri": location.rstrip("/") + "/", "S3DataType": "S3Prefix", "CompressionType": "None"}}


def _variant(wanted: "Deployment") -> dict[str, Any]:
    # Generations differ widely in length, so the default, a random instance, leaves some idle.
    routing = {} if wanted.async_output else {"RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}}
    return {
        "VariantName": VARIANT,
        "ModelName": wanted.name,
        "InitialInstanceCount": max(wanted.instance_count, wanted.min_instances or 0),
        "InstancePools": [
            {"InstanceType": kind, "Priority": priority} for priority, kind in enumerate(wanted.instance_types, 1)
        ],
        "VariantInstanceProvisionTimeoutInSeconds": _CAPACITY_SEARCH_SECONDS,
        "InferenceAmiVersion": _CUDA_13_AMI,
        "ModelDataDownloadTimeoutInSeconds": wanted.startup_timeout,
        "ContainerStartupHealthCheckTimeoutInSeconds": wanted.startup_timeout,
        **routing,
    }


def _async_config(wanted: "Deployment", concurrency: int) -> dict[str, Any] | None:
    if not wanted.async_output:
        return None
    prefix = wanted.async_output.rstrip("/")
    topics = _given(SuccessTopic=wanted.sns_topic, ErrorTopic=wanted.sns_topic)
    return {
        "OutputConfig": {
            "S3OutputPath": f"{prefix}/results/",
            "S3FailurePath": f"{prefix}/failures/",
            **_given(KmsKeyId=wanted.kms_key, NotificationConfig=topics),
        },
        "ClientConfig": {"MaxConcurrentInvocationsPerInstance": concurrency},
    }
