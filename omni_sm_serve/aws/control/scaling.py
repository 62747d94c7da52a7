"""Configures Application Auto Scaling for an endpoint's only variant."""

from typing import Any, NamedTuple

from omni_sm_serve.aws.control.account import AWS_ERRORS, Account, is_denied
from omni_sm_serve.aws.control.deployment import VARIANT, Deployment, instance_concurrency

_TRACKING, _WAKING = "omni-sm-serve-load", "omni-sm-serve-wake"
# A new instance takes minutes to load.
_COOLDOWNS = {"ScaleInCooldown": 900, "ScaleOutCooldown": 300}


class Bounds(NamedTuple):
    """Holds the lowest and highest instance count of an endpoint's autoscaling."""

    least: int
    most: int
    # This is the target value of our tracking policy, which a user may have tuned. It is None without that policy.
    load: float | None

    @property
    def is_ours(self) -> bool:
        return self.load is not None


def bounds_of(wanted: Deployment) -> Bounds | None:
    if not wanted.max_instances:
        return None
    return Bounds(wanted.min_instances or 0, wanted.max_instances, instance_concurrency(wanted))


class Scaling:
    """Reads, applies and removes the autoscaling policies of one endpoint."""

    def __init__(self, account: Account, endpoint: str) -> None:
        self._account = account
        self._endpoint = endpoint
        self._scaling = account.client("application-autoscaling")
        self._alarm = f"{_WAKING}-{endpoint}"
        self._target = {
            "ServiceNamespace": "sagemaker",
            "ResourceId": f"endpoint/{endpoint}/variant/{VARIANT}",
            "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
        }

    def current(self) -> Bounds | None:
        """Returns the bounds, or None without autoscaling.

        Denied access also gives None, as most callers who use no autoscaling lack the permission.
        """
        try:
            targets = self._scaling.describe_scalable_targets(
                ServiceNamespace="sagemaker", ResourceIds=[self._target["ResourceId"]]
            )["ScalableTargets"]
            if not targets:
                return None
            tracking = self._policies().get(_TRACKING, {}).get("TargetTrackingScalingPolicyConfiguration", {})
            return Bounds(targets[0]["MinCapacity"], targets[0]["MaxCapacity"], tracking.get("TargetValue"))
        except AWS_ERRORS as error:
            if is_denied(error):
                return None
            raise

    def apply(self, bounds: Bounds, *, is_async: bool) -> None:
        tracking = {"TargetValue": bounds.load, **self._load_metric(is_async), **_COOLDOWNS}
        self._account.report(f"Setting autoscaling to {bounds.least} to {bounds.most} instances")
        self._scaling.register_scalable_target(**self._target, MinCapacity=bounds.least, MaxCapacity=bounds.most)
        self._scaling.put_scaling_policy(
            **self._target,
            PolicyName=_TRACKING,
            PolicyType="TargetTrackingScaling",
            TargetTrackingScalingPolicyConfiguration=tracking,
        )
        if bounds.least == 0:
            self._add_scale_from_zero()

    def remove(self) -> None:
        """Deregisters the scalable target, which also removes its policies and the alarms of target tracking."""
        if _WAKING in self._policies():
            self._account.client("cloudwatch").delete_alarms(AlarmNames=[self._alarm])
        self._scaling.deregister_scalable_target(**self._target)

    def _policies(self) -> dict[str, Any]:
        policies = self._scaling.describe_scaling_policies(**self._target)["ScalingPolicies"]
        return {policy["PolicyName"]: policy for policy in policies}

    def _load_metric(self, is_async: bool) -> dict[str, Any]:
        if is_async:
            return {"CustomizedMetricSpecification": self._metric("ApproximateBacklogSizePerInstance")}
        kind = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
        return {"PredefinedMetricSpecification": {"PredefinedMetricType": kind}}

    def _metric(self, name: str) -> dict[str, Any]:
        dimensions = [{"Name": "EndpointName", "Value": self._endpoint}]
        return {"MetricName": name, "Namespace": "AWS/SageMaker", "Dimensions": dimensions, "Statistic": "Average"}

    def _add_scale_from_zero(self) -> None:
        """Adds a policy that starts an instance for a single queued request.

        Target tracking would wait until the backlog exceeds its target.
        """
        policy = self._scaling.put_scaling_policy(
            **self._target,
            PolicyName=_WAKING,
            PolicyType="StepScaling",
            StepScalingPolicyConfiguration={
                "AdjustmentType": "ChangeInCapacity",
                "Cooldown": _COOLDOWNS["ScaleOutCooldown"],
                "StepAdjustments": [{"MetricIntervalLowerBound": 0, "ScalingAdjustment": 1}],
            },
        )
        self._account.client("cloudwatch").put_metric_alarm(
            AlarmName=self._alarm,
            **self._metric("HasBacklogWithoutCapacity"),
            Period=60,
            EvaluationPeriods=1,
            Threshold=1,
            ComparisonOperator="GreaterThanOrEqualToThreshold",
            AlarmActions=[policy["PolicyARN"]],
        )
