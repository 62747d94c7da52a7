"""Builds the parameters of the SageMaker calls that create an endpoint. It never calls AWS."""

import re
from collections.abc import Mapping
from typing import Any

from omni_sm_serve.aws.control.options import Options

VARIANT = "AllTraffic"
CAPACITY_SEARCH_SECONDS = 1800
_CUDA_13_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"
_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSW(OR)?D|CREDENTIALS|AUTH|HEADERS)($|_)", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/@\s]+@")

Parameters = dict[str, Any]


def create_calls(wanted: Options, region: Any) -> dict[str, Parameters]:
    """Returns the parameters of CreateModel, CreateEndpointConfig and CreateEndpoint, in that order."""
    tags = tags_parameter(wanted.tags)
    vpc = _given(Subnets=list(wanted.subnets), SecurityGroupIds=list(wanted.security_groups))
    source = wanted.model_data and model_data_source(artifact_uri(wanted.model_data))
    container = _given(Image=wanted.image, Environment=wanted.variables(region), ModelDataSource=source)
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
            **_given(AsyncInferenceConfig=_async_config(wanted), KmsKeyId=wanted.kms_key),
            **tags,
        },
        "CreateEndpoint": {"EndpointName": wanted.name, "EndpointConfigName": wanted.name, **tags},
    }


def secret_names(variables: Mapping[str, Any]) -> list[str]:
    """Returns the variables whose values must not be printed. A secret's ARN may be."""
    return [
        name
        for name, value in variables.items()
        if (_SECRET_NAME.search(name) and not value.startswith("arn:")) or _URL_WITH_PASSWORD.search(value)
    ]


def tags_parameter(tags: Mapping[str, str]) -> Parameters:
    return _given(Tags=[{"Key": key, "Value": value} for key, value in tags.items()])


def dimensions(**values: Any) -> list[Parameters]:
    return [{"Name": name, "Value": value} for name, value in values.items()]


def log_group(endpoint: str) -> str:
    return f"/aws/sagemaker/Endpoints/{endpoint}"


def artifact_uri(location: str) -> str:
    return location if location.endswith((".tar.gz", ".tgz")) else location.rstrip("/") + "/"


def model_data_source(uri: str) -> Parameters:
    kind, compression = ("S3Prefix", "None") if uri.endswith("/") else ("S3Object", "Gzip")
    return {"S3DataSource": {"S3Uri": uri, "S3DataType": kind, "CompressionType": compression}}


def _given(**members: Any) -> Parameters:
    return {name: value for name, value in members.items() if value}


def _variant(wanted: Options) -> Parameters:
    # Generations differ widely in length, so the default, a random instance, leaves some idle.
    routing = {} if wanted.async_output else {"RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}}
    return {
        "VariantName": VARIANT,
        "ModelName": wanted.name,
        "InitialInstanceCount": max(wanted.instance_count, wanted.min_instances or 0),
        **_instances(wanted.types),
        "InferenceAmiVersion": _CUDA_13_AMI,
        "ModelDataDownloadTimeoutInSeconds": wanted.startup_timeout,
        "ContainerStartupHealthCheckTimeoutInSeconds": wanted.startup_timeout,
        **routing,
    }


def _instances(types: list[str]) -> Parameters:
    """Uses pools only for several types, as Terraform, moto and older SDKs do not know them."""
    if len(types) == 1:
        return {"InstanceType": types[0]}
    return {
        "InstancePools": [{"InstanceType": kind, "Priority": priority} for priority, kind in enumerate(types, 1)],
        "VariantInstanceProvisionTimeoutInSeconds": CAPACITY_SEARCH_SECONDS,
    }


def _async_config(wanted: Options) -> Parameters | None:
    if not wanted.async_output:
        return None
    prefix = wanted.async_output.rstrip("/")
    topics = _given(SuccessTopic=wanted.sns_topic, ErrorTopic=wanted.sns_topic)
    return {
        "OutputConfig": {
            "S3OutputPath": f"{prefix}/results/",
            "S3FailurePath": f"{prefix}/failures/",
            **_given(KmsKeyId=wanted.results_kms_key or wanted.kms_key, NotificationConfig=topics),
        },
        "ClientConfig": {"MaxConcurrentInvocationsPerInstance": wanted.instance_concurrency()},
    }
