"""Reads and configures Application Auto Scaling for an endpoint's only variant."""

from typing import NamedTuple

from omni_sm_serve.aws.control import scaling_calls
from omni_sm_serve.aws.control.account import AWS_ERRORS, Account, Description, is_denied
from omni_sm_serve.aws.control.scaling_calls import LOAD, TRACKING, WAKE, WORK, ScalingCalls

# A user may have tuned these members of our policies, and no option sets them.
_TUNABLE = ("ScaleInCooldown", "ScaleOutCooldown", "DisableScaleIn")


class LiveScaling(NamedTuple):
    """Holds the lowest and highest instance count of an endpoint's autoscaling, and its policies by name."""

    least: int
    most: int
    policies: dict[str, Description]
    suspended: dict[str, bool]

    @property
    def target(self) -> float | None:
        """Returns the target value of our policies, or None if `deploy` did not set this autoscaling."""
        return self.tracking(WORK).get("TargetValue") or self.tracking(LOAD).get("TargetValue")

    @property
    def is_all_ours(self) -> bool:
        return self.target is not None and self.policies.keys() <= {LOAD, WORK, WAKE}

    def tracking(self, policy: str) -> Description:
        return dict(self.policies.get(policy, {}).get(TRACKING, {}))


class Scaling:
    """Reads, applies and removes the autoscaling policies of one endpoint."""

    def __init__(self, account: Account, endpoint: str) -> None:
        self._account = account
        self._endpoint = endpoint
        self._target = scaling_calls.scalable_target(endpoint)

    def current(self, *, patient: bool = True) -> LiveScaling | None:
        """Returns the autoscaling, or None without any.

        Denied access also gives None, as most callers who use no autoscaling lack the permission.
        """
        client = self._account.client("application-autoscaling", patient=patient)
        try:
            targets = client.describe_scalable_targets(
                ServiceNamespace="sagemaker", ResourceIds=[self._target["ResourceId"]]
            )["ScalableTargets"]
            policies = client.describe_scaling_policies(**self._target)["ScalingPolicies"] if targets else []
        except AWS_ERRORS as error:
            if is_denied(error):
                return None
            raise
        if not targets:
            return None
        target, named = targets[0], {policy["PolicyName"]: policy for policy in policies}
        return LiveScaling(target["MinCapacity"], target["MaxCapacity"], named, target.get("SuspendedState", {}))

    def apply(self, calls: ScalingCalls, before: LiveScaling | None = None) -> None:
        client, target = self._account.client("application-autoscaling"), calls.target
        self._account.report(
            f"Setting autoscaling to {target['MinCapacity']} to {target['MaxCapacity']} instances, with a target of "
            f"{calls.policies[0][TRACKING]['TargetValue']:g} requests, sockets and jobs on each"
        )
        client.register_scalable_target(
            **target, **({"SuspendedState": before.suspended} if before and before.suspended else {})
        )
        for policy in calls.policies:
            if before and TRACKING in policy:
                live = before.tracking(policy["PolicyName"])
                policy = policy | {TRACKING: policy[TRACKING] | {key: live[key] for key in _TUNABLE if key in live}}
            arn = client.put_scaling_policy(**self._target, **policy)["PolicyARN"]
            if policy["PolicyName"] == WAKE and calls.wake_alarm:
                self._account.client("cloudwatch").put_metric_alarm(**calls.wake_alarm, AlarmActions=[arn])

    def remove(self) -> None:
        """Deregisters the scalable target, which also removes its policies and the alarms of target tracking."""
        if (live := self.current()) is None:
            return
        if WAKE in live.policies:
            self._account.client("cloudwatch").delete_alarms(AlarmNames=[scaling_calls.wake_alarm_name(self._endpoint)])
        self._account.client("application-autoscaling").deregister_scalable_target(**self._target)
