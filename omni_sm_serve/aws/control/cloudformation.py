"""Writes the calls that `deploy` would make as a CloudFormation template, and adds a dashboard."""

import json
import re
from typing import Any

from omni_sm_serve.aws.control import canary
from omni_sm_serve.aws.control.calls import Parameters, create_calls, log_group, secret_names
from omni_sm_serve.aws.control.options import Options
from omni_sm_serve.aws.control.scaling_calls import WAKE, ScalingCalls, scaling_calls
from omni_sm_serve.protocol import cloudwatch

# Each graph's title, and the metric and statistics that it draws.
_GRAPHS = {
    "Open work on an instance": (cloudwatch.OPEN_WORK, "Average", "Maximum"),
    "Errors": (cloudwatch.ERRORS, "Sum"),
    "Share that failed": (cloudwatch.ERRORS, "Average"),
    "Latency": (cloudwatch.LATENCY, "p50", "p95"),
    "Wait in the queue": (cloudwatch.QUEUE_WAIT, "p50", "p95"),
    "Time to first audio": (cloudwatch.FIRST_AUDIO, "p50", "p95"),
}


def template(wanted: Options, canary_percent: int | None) -> Parameters:
    """Returns the template. Secrets become parameters, as a template is kept in version control."""
    canary.check(canary_percent)
    model, config, endpoint = create_calls(wanted, {"Ref": "AWS::Region"}).values()
    secrets = {name: _logical_id(name) for name in secret_names(wanted.environment)}
    model["PrimaryContainer"]["Environment"] |= {name: {"Ref": parameter} for name, parameter in secrets.items()}
    # A change replaces these two, which CloudFormation cannot do under a fixed name.
    del model["ModelName"], config["EndpointConfigName"]
    (variant,) = config["ProductionVariants"]
    variant["ModelName"] = {"Fn::GetAtt": ["Model", "ModelName"]}
    endpoint["EndpointConfigName"] = {"Fn::GetAtt": ["EndpointConfig", "EndpointConfigName"]}
    resources = {
        "Model": _resource("SageMaker::Model", model),
        "EndpointConfig": _resource("SageMaker::EndpointConfig", config),
        "Endpoint": _resource("SageMaker::Endpoint", endpoint),
        "Dashboard": _resource("CloudWatch::Dashboard", {"DashboardBody": {"Fn::Sub": _dashboard(wanted.name)}}),
    }
    if scaling := scaling_calls(wanted):
        endpoint["RetainAllVariantProperties"] = True  # or an update would undo a scale-out
        resources |= _scaling(scaling)
    if canary_percent:
        alarms = canary.alarms(wanted.name, endpoint["EndpointConfigName"])
        named = dict(zip(("ServerErrorsAlarm", "FailedWorkAlarm"), alarms, strict=True))
        resources |= {name: _resource("CloudWatch::Alarm", alarm) for name, alarm in named.items()}
        references = [{"Ref": name} for name in named]
        endpoint["DeploymentConfig"] = canary.deployment_config(
            canary_percent, variant["InitialInstanceCount"], references
        )
    parameters = {key: {"Type": "String", "NoEcho": True, "Description": name} for name, key in secrets.items()}
    return {
        "AWSTemplateFormatVersion": "2010-09-09",
        "Description": f"The SageMaker endpoint {wanted.name}, from omni-sm-serve",
        **({"Parameters": parameters} if parameters else {}),
        "Resources": resources,
        "Outputs": {"EndpointName": {"Value": {"Fn::GetAtt": ["Endpoint", "EndpointName"]}}},
    }


def _resource(kind: str, properties: Parameters) -> Parameters:
    return {"Type": f"AWS::{kind}", "Properties": properties}


def _logical_id(name: str) -> str:
    return re.sub("[^a-zA-Z0-9]", "", name.title())


def _scaling(calls: ScalingCalls) -> dict[str, Parameters]:
    found = {"ScalableTarget": _resource("ApplicationAutoScaling::ScalableTarget", calls.target)}
    found["ScalableTarget"]["DependsOn"] = "Endpoint"
    for policy in calls.policies:
        properties = policy | {"ScalingTargetId": {"Ref": "ScalableTarget"}}
        found[_logical_id(policy["PolicyName"])] = _resource("ApplicationAutoScaling::ScalingPolicy", properties)
    if calls.wake_alarm:
        action = {"AlarmActions": [{"Ref": _logical_id(WAKE)}]}
        found["WakeAlarm"] = _resource("CloudWatch::Alarm", calls.wake_alarm | action)
    return found


def _dashboard(endpoint: str) -> str:
    def widget(kind: str, title: str, width: int, **properties: Any) -> Parameters:
        return {"type": kind, "width": width, "properties": {"title": title, "region": "${AWS::Region}", **properties}}

    widgets = []
    for title, (metric, *statistics) in _GRAPHS.items():
        series = [[cloudwatch.NAMESPACE, metric, cloudwatch.DIMENSION, endpoint, {"stat": it}] for it in statistics]
        widgets.append(widget("metric", title, 8, period=60, metrics=series))
    failures = "fields @timestamp, @message | filter status >= 500 | sort @timestamp desc | limit 20"
    widgets.append(widget("log", "Latest failures", 24, query=f"SOURCE '{log_group(endpoint)}' | {failures}"))
    return json.dumps({"widgets": widgets})
