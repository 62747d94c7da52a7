"""Builds the parameters of the calls that give an endpoint autoscaling. It never calls AWS."""

from typing import NamedTuple

from omni_sm_serve.aws.control.calls import VARIANT, Parameters, dimensions
from omni_sm_serve.aws.control.options import Options
from omni_sm_serve.protocol import cloudwatch

# AWS adds an instance if any tracking policy asks for one, and removes one only if all agree.
LOAD, WORK, WAKE = "omni-sm-serve-load", "omni-sm-serve-work", "omni-sm-serve-wake"
TRACKING = "TargetTrackingScalingPolicyConfiguration"
# A new instance takes minutes to load.
_COOLDOWNS = {"ScaleInCooldown": 900, "ScaleOutCooldown": 300}


class ScalingCalls(NamedTuple):
    """Holds the parameters of RegisterScalableTarget, PutScalingPolicy and PutMetricAlarm."""

    target: Parameters
    # These lack the members of `scalable_target`.
    policies: list[Parameters]
    # Its action must be the policy WAKE, which has an ARN only once it exists.
    wake_alarm: Parameters | None


def scalable_target(endpoint: str) -> Parameters:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{endpoint}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def wake_alarm_name(endpoint: str) -> str:
    return f"{WAKE}-{endpoint}"


def scaling_calls(wanted: Options, *, has_metrics: bool = True) -> ScalingCalls | None:
    """Returns the calls, if it has autoscaling. A policy on a metric that no container prints would bar scaling in."""
    if not wanted.max_instances:
        return None
    value = wanted.work_per_instance()
    target = scalable_target(wanted.name) | {"MinCapacity": wanted.min_instances, "MaxCapacity": wanted.max_instances}
    policies = [_tracking(LOAD, value, _requests(wanted))]
    if has_metrics:
        policies.append(_tracking(WORK, value, _open_work(wanted.name, value)))
    if wanted.min_instances:
        return ScalingCalls(target, policies, None)
    return ScalingCalls(target, [*policies, _wake_policy()], _wake_alarm(wanted.name))


def _tracking(name: str, value: float, metric: Parameters) -> Parameters:
    config = {"TargetValue": value, **metric, **_COOLDOWNS}
    return {"PolicyName": name, "PolicyType": "TargetTrackingScaling", TRACKING: config}


def _requests(wanted: Options) -> Parameters:
    """Returns SageMaker's own count, which comes sooner than a container's, and includes an async endpoint's queue."""
    if wanted.async_output:
        return {"CustomizedMetricSpecification": _async_metric("ApproximateBacklogSizePerInstance", wanted.name)}
    kind = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
    return {"PredefinedMetricSpecification": {"PredefinedMetricType": kind}}


def _open_work(endpoint: str, target: float) -> Parameters:
    """Returns the work on each instance, but no less than the target while any job is open.

    SageMaker chooses the instance that goes, and does not wait for its jobs.
    """
    inputs = {"work": (cloudwatch.OPEN_WORK, "Average"), "jobs": (cloudwatch.OPEN_JOBS, "Maximum")}
    metrics: list[Parameters] = [
        {"Id": key, "MetricStat": {"Metric": container_metric(name, endpoint), "Stat": stat}, "ReturnData": False}
        for key, (name, stat) in inputs.items()
    ]
    held = f"IF(FILL(jobs, 0) > 0 AND work < {target:g}, {target:g}, work)"
    return {
        "CustomizedMetricSpecification": {"Metrics": [*metrics, {"Id": "held", "Expression": held, "ReturnData": True}]}
    }


def container_metric(name: str, endpoint: str) -> Parameters:
    owner = dimensions(**{cloudwatch.DIMENSION: endpoint})
    return {"Namespace": cloudwatch.NAMESPACE, "MetricName": name, "Dimensions": owner}


def _async_metric(name: str, endpoint: str) -> Parameters:
    owner = dimensions(EndpointName=endpoint)
    return {"Namespace": "AWS/SageMaker", "MetricName": name, "Dimensions": owner, "Statistic": "Average"}


def _wake_policy() -> Parameters:
    """Returns a policy that starts an instance for a single queued request, which is too little for tracking."""
    step = {
        "AdjustmentType": "ChangeInCapacity",
        "Cooldown": _COOLDOWNS["ScaleOutCooldown"],
        "StepAdjustments": [{"MetricIntervalLowerBound": 0, "ScalingAdjustment": 1}],
    }
    return {"PolicyName": WAKE, "PolicyType": "StepScaling", "StepScalingPolicyConfiguration": step}


def _wake_alarm(endpoint: str) -> Parameters:
    return {
        "AlarmName": wake_alarm_name(endpoint),
        **_async_metric("HasBacklogWithoutCapacity", endpoint),
        "Period": 60,
        "EvaluationPeriods": 1,
        "Threshold": 1,
        "ComparisonOperator": "GreaterThanOrEqualToThreshold",
    }
