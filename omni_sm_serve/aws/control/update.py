"""Updates a live endpoint. SageMaker starts a new fleet beside the old, and moves the traffic once that is healthy."""

import contextlib
from collections.abc import Iterator
from typing import Any

from botocore.exceptions import ClientError

from omni_sm_serve.aws.control import revisions
from omni_sm_serve.aws.control.account import AWS_ERRORS, Account, Description, as_deployment_error, is_denied
from omni_sm_serve.aws.control.deployment import MANY_INSTANCES_SETTING, VARIANT, Deployment, instance_concurrency
from omni_sm_serve.aws.control.lifecycle import EndpointResources, was_rejected
from omni_sm_serve.aws.control.live_endpoint import LiveEndpoint
from omni_sm_serve.aws.control.scaling import Bounds, bounds_of
from omni_sm_serve.aws.control.update_calls import is_ours, update_calls
from omni_sm_serve.errors import DeploymentError


def update(resources: EndpointResources, wanted: Deployment, *, keep_instance_count: bool) -> None:
    account = resources.account
    with as_deployment_error(f"update {wanted.name}"):
        live = LiveEndpoint.read(account, wanted.name, account.wait_until_stable(wanted.name))
        tags = _tags_of(account, live) | dict(wanted.tags)
    _check(live, wanted)
    bounds = _bounds_after(live, wanted)
    if bounds and not keep_instance_count and wanted.instance_count > bounds.most:
        raise DeploymentError(f"--instance-count is over the {bounds.most} of its autoscaling. Raise --max-instances.")
    instances = live.instances("Desired") if keep_instance_count else None
    model, config, change = update_calls(wanted, instances, tags).values()
    if max(instances or 0, bounds.most if bounds else 0) > 1:  # the endpoint keeps a count or autoscaling that it has
        model["PrimaryContainer"]["Environment"].setdefault(MANY_INSTANCES_SETTING, "true")
    if dropped := _dropped(live, wanted, model):
        account.report(f"The update drops {', '.join(dropped)}")
    with resources.undoing_on_failure(), _scaling_paused(resources, live, wanted):
        resources.make("Model", model)
        resources.make("EndpointConfig", config)
        endpoint = _switch(resources, live, change)
        if endpoint["EndpointStatus"] != "InService":
            raise resources.failure("was not updated, and may run on both configurations", endpoint)
        if endpoint["EndpointConfigName"] != change["EndpointConfigName"]:
            resources.made = dict.fromkeys(("EndpointConfig", "Model"), change["EndpointConfigName"])
            raise resources.failure("was rolled back, and runs as before", endpoint)
    with as_deployment_error(f"finish the update of {wanted.name}, which runs on its new configuration"):
        if bounds and (wanted.max_instances or bounds != live.bounds):
            resources.scaling.apply(bounds, is_async=bool(wanted.async_output))
        if wanted.tags:
            account.client("sagemaker").add_tags(ResourceArn=endpoint["EndpointArn"], Tags=config["Tags"])
        old = revisions.all_names(account, wanted.name) | {live.endpoint["EndpointConfigName"]}
        # Newer names stay: they belong to an update that someone else has begun meanwhile.
        new = change["EndpointConfigName"]
        revisions.remove_unused(
            account, [name for name in old if is_ours(wanted.name, name) and (name == wanted.name or name < new)]
        )


def _tags_of(account: Account, live: LiveEndpoint) -> dict[str, str]:
    """Returns the endpoint's tags, as an account that requires tags also requires them on the new resources."""
    pages = account.client("sagemaker").get_paginator("list_tags").paginate(ResourceArn=live.endpoint["EndpointArn"])
    try:
        return {tag["Key"]: tag["Value"] for tag in pages.search("Tags") if tag and not tag["Key"].startswith("aws:")}
    except AWS_ERRORS as error:
        if not is_denied(error):
            raise
        account.report(f"The new model and configuration get only the tags that are given. {error}")
        return {}


def _bounds_after(live: LiveEndpoint, wanted: Deployment) -> Bounds | None:
    bounds = bounds_of(wanted) or live.bounds
    if bounds and live.bounds and live.bounds.is_ours:
        return bounds._replace(load=wanted.concurrency or live.bounds.load)
    return bounds


def _dropped(live: LiveEndpoint, wanted: Deployment, model: Description) -> list[str]:
    """Returns the options and variables that the live endpoint has and the update leaves out."""
    queue = live.config.get("AsyncInferenceConfig", {})
    at_once = queue.get("ClientConfig", {}).get("MaxConcurrentInvocationsPerInstance")
    options = {
        "--concurrency": not wanted.concurrency and at_once not in (None, instance_concurrency(wanted)),
        "--model-data": "ModelDataSource" in live.container and not wanted.model_data,
        "--sns-topic": "NotificationConfig" in queue.get("OutputConfig", {}) and not wanted.sns_topic,
    }
    variables = live.container.get("Environment", {}).keys() - model["PrimaryContainer"]["Environment"].keys()
    return [*(option for option, is_dropped in options.items() if is_dropped), *sorted(variables)]


def _switch(resources: EndpointResources, live: LiveEndpoint, change: dict[str, Any]) -> Description:
    """Calls UpdateEndpoint and waits for the outcome.

    Once SageMaker may be using the new configuration, no clean-up may remove it, whatever happens to this command.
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
        endpoint = account.wait_until_stable(resources.name, leaving=live.endpoint)
    except (KeyboardInterrupt, *AWS_ERRORS) as error:
        if resources.made:
            raise
        raise DeploymentError(f"{str(error) or 'Interrupted.'} {goes_on}") from error
    if endpoint is None:
        raise DeploymentError(f"The endpoint {resources.name} was deleted while it was being updated.")
    return endpoint


def _check(live: LiveEndpoint, wanted: Deployment) -> None:
    if (status := live.endpoint["EndpointStatus"]) == "Failed":
        raise DeploymentError(f"The endpoint {wanted.name} is {status}. Delete it, and deploy it again.")
    if [variant["VariantName"] for variant in live.config.get("ProductionVariants", ())] != [VARIANT]:
        raise DeploymentError(f"--update needs the endpoint's configuration, with one variant named {VARIANT}.")
    if ("AsyncInferenceConfig" in live.config) != bool(wanted.async_output):
        raise DeploymentError("An update cannot change whether an endpoint is async. Check --async-output.")
    protections = {
        "--subnet and --security-group": live.model.get("VpcConfig") and not wanted.subnets,
        "--network-isolation": live.model.get("EnableNetworkIsolation") and not wanted.network_isolation,
        "--kms-key": live.config.get("KmsKeyId") and not wanted.kms_key,
    }
    if lost := [option for option, is_lost in protections.items() if is_lost]:
        raise DeploymentError(
            f"The endpoint has {', '.join(lost)}, and an update keeps only what it is given. Pass that again, or "
            "deploy under a new name to drop it."
        )
    if _changes_type(live, wanted) and live.bounds and not live.bounds.is_ours:
        raise DeploymentError(
            "SageMaker cannot change the instance type while autoscaling is on. Deregister the endpoint's scalable "
            "target first: `deploy` did not create it, and so leaves it alone."
        )


def _changes_type(live: LiveEndpoint, wanted: Deployment) -> bool:
    return live.instance_types != list(wanted.instance_types)


@contextlib.contextmanager
def _scaling_paused(resources: EndpointResources, live: LiveEndpoint, wanted: Deployment) -> Iterator[None]:
    """Removes autoscaling while the instance type changes, as SageMaker requires, and restores it afterwards."""
    if not (live.bounds and _changes_type(live, wanted)):
        yield
        return
    resources.account.report("Removing autoscaling while the instance type changes")
    resources.scaling.remove()
    try:
        yield
    except BaseException as error:
        _resume_scaling(resources, live.bounds, wanted, str(error) or "Interrupted.")
        raise
    _resume_scaling(resources, live.bounds, wanted, f"The endpoint {wanted.name} was updated.")


def _resume_scaling(resources: EndpointResources, bounds: Bounds, wanted: Deployment, outcome: str) -> None:
    try:
        resources.scaling.apply(bounds, is_async=bool(wanted.async_output))
    except AWS_ERRORS as error:
        again = f"--min-instances {bounds.least} --max-instances {bounds.most}"
        raise DeploymentError(
            f"{outcome}\nAutoscaling is off, and could not be set again: {error}. Update with {again}."
        ) from error
