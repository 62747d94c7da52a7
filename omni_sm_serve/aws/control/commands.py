"""Defines the public functions deploy, update and delete. They import boto3 only when they are called."""

from typing import TYPE_CHECKING

from omni_sm_serve.aws import sdk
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
    region: str | None = None,
    on_progress: Progress | None = None,
) -> None:
    """Changes a live endpoint to match `deployment`, by SageMaker's blue/green update, and waits until that ends.

    Raises as `deploy` does, also if SageMaker rolls the update back. After KeyboardInterrupt the update goes on.
    """
    resources = _resources(deployment.name, region, on_progress)
    from omni_sm_serve.aws.control import update

    update.update(resources, deployment, keep_instance_count=keep_instance_count)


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
