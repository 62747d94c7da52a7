"""`deploy` and `delete`."""

from typing import TYPE_CHECKING

from omni_sm_serve.aws import sdk
from omni_sm_serve.aws.control.deployment import Deployment, check_name
from omni_sm_serve.progress import Progress

if TYPE_CHECKING:
    from omni_sm_serve.aws.control.lifecycle import Resources


def deploy(deployment: Deployment, *, region: str | None = None, on_progress: Progress | None = None) -> None:
    """Creates the endpoint and waits until it is in service.

    After any failure or KeyboardInterrupt, what was created is removed first. That can take minutes, since an
    endpoint cannot be deleted while it is being created. Raises CapacityError if AWS has none of the instance types
    free, and otherwise DeploymentError.
    """
    _resources(deployment.name, region, on_progress).create(deployment)


def delete(name: str, *, region: str | None = None, on_progress: Progress | None = None) -> list[str]:
    """Removes the endpoint, configuration and model of that name, and returns which of them existed.

    It waits for an endpoint that is changing, and then until the endpoint is gone. It is safe to run again.
    """
    check_name(name)
    return _resources(name, region, on_progress).remove()


def _resources(name: str, region: str | None, on_progress: Progress | None) -> "Resources":
    session = sdk.open_session(region)
    from botocore.config import Config

    from omni_sm_serve.aws.control.lifecycle import Resources

    # One throttled or lost poll must not undo a deployment.
    with sdk.configuring():
        client = session.client("sagemaker", config=Config(retries={"mode": "standard", "total_max_attempts": 10}))
    return Resources(client, name, on_progress or (lambda _: None))
