"""Updates a live endpoint. SageMaker starts a new fleet beside the old, and moves the traffic once that is healthy."""

import contextlib
from collections.abc import Iterator

from botocore.exceptions import ClientError

from omni_sm_serve.aws.control import canary, revisions
from omni_sm_serve.aws.control.account import AWS_ERRORS, Description, as_deployment_error
from omni_sm_serve.aws.control.calls import Parameters, tags_parameter
from omni_sm_serve.aws.control.lifecycle import EndpointResources, was_rejected
from omni_sm_serve.aws.control.scaling_calls import ScalingCalls
from omni_sm_serve.aws.control.update_plan import Plan
from omni_sm_serve.errors import DeploymentError


def carry_out(resources: EndpointResources, plan: Plan) -> None:
    account, name = resources.account, resources.name
    if plan.replaces_fleet:
        _replace_fleet(resources, plan)
    with as_deployment_error(f"finish the update of {name}, which runs as you asked"):
        if plan.removes_scaling:
            resources.scaling.remove()
        if plan.new_scaling and not plan.pauses_scaling:
            resources.scaling.apply(plan.new_scaling, plan.live_scaling)
        if plan.new_tags:
            arn = plan.live.endpoint["EndpointArn"]
            account.client("sagemaker").add_tags(ResourceArn=arn, **tags_parameter(plan.new_tags))
        if plan.canary_percent:
            resources.remove_alarms()
        if plan.replaces_fleet:
            _remove_old_revisions(resources, plan)


def _replace_fleet(resources: EndpointResources, plan: Plan) -> None:
    model, config, change = plan.calls().values()
    with resources.undoing_on_failure(), _scaling_paused(resources, plan):
        resources.make("Model", model)
        resources.make("EndpointConfig", config)
        if plan.canary_percent:
            _set_alarms(resources, plan)
        endpoint = _switch(resources, plan, change)
        if endpoint["EndpointStatus"] != "InService":
            raise resources.failure("was not updated, and may run on both configurations", endpoint)
        if endpoint["EndpointConfigName"] != plan.name:
            resources.made |= dict.fromkeys(("EndpointConfig", "Model"), plan.name)
            raise resources.failure("was rolled back, and runs as before", endpoint)


def _remove_old_revisions(resources: EndpointResources, plan: Plan) -> None:
    account, name = resources.account, resources.name
    old = revisions.all_names(account, name) | {plan.live.endpoint["EndpointConfigName"]}
    if previous := revisions.Previous.noted_in(plan.revision.variables):
        old.discard(previous.config)
    # Newer names stay: they belong to an update that someone else has begun meanwhile.
    revisions.remove_unused(
        account, [it for it in old if revisions.is_ours(name, it) and (it == name or it < plan.name)]
    )


def _set_alarms(resources: EndpointResources, plan: Plan) -> None:
    resources.made["Alarms"] = resources.name
    resources.remove_alarms()  # those of an interrupted update would keep their state
    for alarm in canary.alarms(resources.name, plan.name):
        resources.account.client("cloudwatch").put_metric_alarm(**alarm)
    minutes = canary.WATCH_SECONDS // 60
    if plan.revision.variant["InitialInstanceCount"] > 1:
        how = f"{plan.canary_percent}% of the new instances get traffic for {minutes} minutes, and then all"
    else:
        how = "One instance cannot be split, so it gets all traffic at once"
    resources.account.report(f"{how}. Errors roll the update back until {minutes} minutes after that")


def _switch(resources: EndpointResources, plan: Plan, change: Parameters) -> Description:
    """Calls UpdateEndpoint and waits for the outcome.

    While SageMaker may be using the new configuration and its alarms, no clean-up may remove them, whatever happens to
    this command.
    """
    account, made, resources.made = resources.account, resources.made, {}
    goes_on = f"The update may go on. Run: omni-sm-serve status {resources.name} --region {account.region}"
    account.report(f"Updating the endpoint {resources.name}")
    try:
        try:
            account.call_once_found("UpdateEndpoint", change)
        except ClientError as error:
            if was_rejected(error):
                resources.made = made
            raise
        endpoint = account.wait_until_stable(resources.name, leaving=plan.live.endpoint)
    except (KeyboardInterrupt, *AWS_ERRORS) as error:
        if resources.made:
            raise
        raise DeploymentError(f"{str(error) or 'Interrupted.'} {goes_on}") from error
    if "Alarms" in made:
        resources.made["Alarms"] = made["Alarms"]
    if endpoint is None:
        raise DeploymentError(f"The endpoint {resources.name} was deleted while it was being updated.")
    return endpoint


@contextlib.contextmanager
def _scaling_paused(resources: EndpointResources, plan: Plan) -> Iterator[None]:
    """Removes autoscaling for the update, as SageMaker requires for a new instance type, and then sets it again."""
    if not plan.pauses_scaling:
        yield
        return
    resources.account.report("Removing autoscaling until the update ends")
    resources.scaling.remove()
    try:
        yield
    except BaseException as error:
        _resume_scaling(resources, plan, plan.old_scaling, str(error) or "Interrupted.")
        raise
    if not plan.removes_scaling:
        _resume_scaling(
            resources, plan, plan.new_scaling or plan.old_scaling, f"The endpoint {resources.name} was updated."
        )


def _resume_scaling(resources: EndpointResources, plan: Plan, calls: ScalingCalls | None, outcome: str) -> None:
    if calls is None:
        raise DeploymentError(f"{outcome}\nIts autoscaling has been removed.")
    try:
        resources.scaling.apply(calls, plan.live_scaling)
    except AWS_ERRORS as error:
        again = f"--min-instances {calls.target['MinCapacity']} --max-instances {calls.target['MaxCapacity']}"
        raise DeploymentError(
            f"{outcome}\nAutoscaling is off, and could not be set again: {error}. Update with {again}."
        ) from error
