"""Builds what makes an update a canary: its traffic shifting, and the alarms that roll it back."""

from typing import Any

from omni_sm_serve.aws.control.calls import CAPACITY_SEARCH_SECONDS, VARIANT, Parameters, dimensions
from omni_sm_serve.aws.control.options import LONGEST_START_SECONDS
from omni_sm_serve.aws.control.scaling_calls import container_metric
from omni_sm_serve.errors import DeploymentError
from omni_sm_serve.protocol import cloudwatch

WATCH_SECONDS = 600
_MOST_FAILING = 0.05
_RULE = {
    "Statistic": "Average",
    "Period": 60,
    "EvaluationPeriods": 1,
    "Threshold": _MOST_FAILING,
    "ComparisonOperator": "GreaterThanThreshold",
    "TreatMissingData": "notBreaching",
}


def check(percent: int | None) -> None:
    if percent is not None and not 1 <= percent <= 50:
        raise DeploymentError("--canary takes a percentage from 1 to 50, which is SageMaker's limit.")


def alarm_names(endpoint: str) -> list[str]:
    return [f"omni-sm-serve-{subject}-{endpoint}" for subject in ("5xx", "errors")]


def alarms(endpoint: str, new_config: Any) -> list[Parameters]:
    """Returns the parameters of PutMetricAlarm for two alarms.

    SageMaker's count tells new instances from old. Only the containers' own sees a job, a socket or a stream fail.
    """
    of_replies, of_all_work = alarm_names(endpoint)
    replies = {
        "Namespace": "AWS/SageMaker",
        "MetricName": "Invocation5XXErrors",
        "Dimensions": dimensions(EndpointName=endpoint, VariantName=VARIANT, EndpointConfigName=new_config),
    }
    all_work = container_metric(cloudwatch.ERRORS, endpoint)
    return [{"AlarmName": of_replies, **replies, **_RULE}, {"AlarmName": of_all_work, **all_work, **_RULE}]


def deployment_config(percent: int, instances: int, alarms: list[Any]) -> Parameters:
    """Returns an update's DeploymentConfig. A lone instance cannot be split, so it is watched after the switch."""
    routing: Parameters = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": 0}
    if instances > 1:
        size = {"Type": "CAPACITY_PERCENT", "Value": percent}
        routing = {"Type": "CANARY", "CanarySize": size, "WaitIntervalInSeconds": WATCH_SECONDS}
    return {
        "BlueGreenUpdatePolicy": {
            "TrafficRoutingConfiguration": routing,
            "TerminationWaitInSeconds": WATCH_SECONDS,
            "MaximumExecutionTimeoutInSeconds": CAPACITY_SEARCH_SECONDS + 2 * (LONGEST_START_SECONDS + WATCH_SECONDS),
        },
        "AutoRollbackConfiguration": {"Alarms": [{"AlarmName": name} for name in alarms]},
    }
