"""Defines the public functions deploy, update, rollback and delete. They import boto3 only when they are called."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from omni_sm_serve.aws import sdk
from omni_sm_serve.aws.control.calls import Parameters
from omni_sm_serve.aws.control.deployment import Deployment, check_name
from omni_sm_serve.progress import Progress

if TYPE_CHECKING:
    from omni_sm_serve.aws.control.account import Account
    from omni_sm_serve.aws.control.lifecycle import EndpointResources


def deploy(deployment: Deployment, *, region: str | None = None, on_progress: Progress | None = None) -> None:
    """Creates the endpoint and waits until it is in service.

    After any failure or KeyboardInterrupt, what was created is removed first. That can take minutes, since an
    endpoint cannot be deleted while it is being created. Raises CapacityError if AWS has none of the instance types
    free, and otherwise DeploymentError.
    """
    _resources(deployment.name, region, on_progress).create(deployment)


def update(
    deployment: Deployment,
    *,
    keep_instance_count: bool = True,
    remove: Sequence[str] = (),
    canary: int | None = None,
    region: str | None = None,
    on_progress: Progress | None = None,
) -> None:
    """Gives a live endpoint the fields that `deployment` sets, by SageMaker's blue/green update, and waits for that.

    All else stays, unless `remove` names it. Raises as `deploy` does, also if SageMaker rolls the update back. After
    KeyboardInterrupt the update goes on.
    """
    named = {field.name: getattr(deployment, field.name) for field in dataclasses.fields(deployment)}
    named = {name: value for name, value in named.items() if value or (name, value) == ("min_instances", 0)}
    if keep_instance_count:
        del named["instance_count"]
    update_fields(named, remove=remove, canary=canary, region=region, on_progress=on_progress)


def update_fields(
    named: Mapping[str, Any],
    *,
    remove: Sequence[str],
    canary: int | None,
    region: str | None,
    on_progress: Progress | None,
    dry_run: bool = False,
) -> dict[str, Parameters]:
    """Does what `update` does for any fields of a `Deployment` that include its name, and returns the calls."""
    resources = _resources(named["name"], region, on_progress)
    from omni_sm_serve.aws.control import account, update, update_plan

    with account.as_deployment_error(f"update {resources.name}"):
        plan = update_plan.Planner(resources.account, resources.name).update(named, remove, canary)
    if not dry_run:
        update.carry_out(resources, plan)
    return plan.calls()


def rollback(name: str, *, region: str | None = None, on_progress: Progress | None = None) -> None:
    """Returns the endpoint to its model and configuration of before the last update. Raises as `update` does."""
    resources = _resources(name, region, on_progress)
    from omni_sm_serve.aws.control import account, update, update_plan

    with account.as_deployment_error(f"roll {name} back"):
        plan = update_plan.Planner(resources.account, name).rollback()
    update.carry_out(resources, plan)


def delete(name: str, *, region: str | None = None, on_progress: Progress | None = None) -> list[str]:
    """Removes the endpoint and the resources that `deploy` made for it, and returns the kinds that it removed.

    A resource that another endpoint uses stays.

    It waits for an endpoint that is changing, and then until the endpoint is gone. It is safe to run again.
    """
    return _resources(name, region, on_progress).remove()


def open_account(name: str, region: str | None, on_progress: Progress | None = None) -> "Account":
    check_name(name)
    session = sdk.open_session(region)
    from omni_sm_serve.aws.control.account import Account

    return Account(session, on_progress or (lambda _: None))


def _resources(name: str, region: str | None, on_progress: Progress | None) -> "EndpointResources":
    account = open_account(name, region, on_progress)
    from omni_sm_serve.aws.control.lifecycle import EndpointResources

    return EndpointResources(account, name)
