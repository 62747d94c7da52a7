"""Defines the commands that manage a SageMaker endpoint: deploy, status, logs and delete."""

import json
import os
import re
import sys
import time
from typing import Annotated, Any

import typer

from omni_sm_serve.cli.signals import signals_as_ctrl_c
from omni_sm_serve.errors import CapacityError, DeploymentError, quoted

_NO_CAPACITY = 75  # EX_TEMPFAIL
_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)($|_)", re.IGNORECASE)

Region = Annotated[str | None, typer.Option(help="The AWS region, if not the configured one.")]


def deploy(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The name of the endpoint, its configuration and its model.")],
    image: Annotated[str, typer.Option(metavar="URI", help="The image, in ECR.")],
    role: Annotated[str, typer.Option(metavar="ARN", help="The endpoint's execution role.")],
    instance_type: Annotated[list[str], typer.Option(help="Up to five, best first. Repeat it, or use commas.")],
    model: Annotated[str | None, typer.Option(help="A hub id.")] = None,
    model_data: Annotated[
        str | None,
        typer.Option(metavar="S3_URI", help="A prefix or .tar.gz: the base model at the root, and adapters/."),
    ] = None,
    async_output: Annotated[
        str | None, typer.Option(metavar="S3_URI", help="Makes an async endpoint, whose results go here.")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(help="Async requests at once on an instance. By default, what the queue can hold.")
    ] = None,
    instance_count: Annotated[int, typer.Option(help="Instances to start with. An update keeps their number.")] = 1,
    min_instances: Annotated[
        int | None, typer.Option(help="Autoscaling's minimum. An async endpoint may go to 0.")
    ] = None,
    max_instances: Annotated[int | None, typer.Option(help="Autoscaling's maximum.")] = None,
    subnet: Annotated[list[str] | None, typer.Option(metavar="ID", help="Repeat it, or use commas.")] = None,
    security_group: Annotated[list[str] | None, typer.Option(metavar="ID", help="Repeat it, or use commas.")] = None,
    network_isolation: Annotated[
        bool, typer.Option("--network-isolation", help="Block all network calls from the container.")
    ] = False,
    kms_key: Annotated[str | None, typer.Option(metavar="KEY", help="Encrypts the volume and async results.")] = None,
    tag: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="May be repeated.")] = None,
    sns_topic: Annotated[
        str | None, typer.Option(metavar="ARN", help="The SNS topic to notify of each async result.")
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Change a live endpoint to what is given.")] = False,
    startup_timeout: Annotated[int, typer.Option(help="Seconds for the download, and again for loading.")] = 3600,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A setting for the container. NAME alone takes this shell's value."),
    ] = None,
    region: Region = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the API calls, and make none.")] = False,
) -> None:
    """Create or update an endpoint, and wait for it. Exits with 75 if AWS has no capacity."""
    from omni_sm_serve import aws, progress
    from omni_sm_serve.aws import sdk
    from omni_sm_serve.aws.control.update_calls import update_calls

    deployment = aws.Deployment(
        name=name,
        image=image,
        role=role,
        instance_types=_items(instance_type),
        model=model,
        model_data=model_data,
        async_output=async_output,
        concurrency=concurrency,
        instance_count=instance_count,
        startup_timeout=startup_timeout,
        environment=dict(map(_variable, env or [])),
        subnets=_items(subnet),
        security_groups=_items(security_group),
        tags=dict(map(_tag, tag or [])),
        kms_key=kms_key,
        network_isolation=network_isolation,
        sns_topic=sns_topic,
        min_instances=min_instances,
        max_instances=max_instances,
    )
    for warning in deployment.warnings():
        print(f"Warning: {warning}", file=sys.stderr)
    if dry_run:
        print(json.dumps(_masked(update_calls(deployment) if update else deployment.requests()), indent=2))
        return
    region = sdk.open_session(region).region_name
    from omni_sm_serve.aws.control.lifecycle import delete_command  # needs boto3

    try:
        with signals_as_ctrl_c(), progress.on_stderr() as report:
            if update:
                keep = getattr(context.get_parameter_source("instance_count"), "name", "") == "DEFAULT"
                aws.update(deployment, keep_instance_count=keep, region=region, on_progress=report)
            else:
                aws.deploy(deployment, region=region, on_progress=report)
    except CapacityError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(_NO_CAPACITY) from None
    print(f"{name} is in service. It costs money until you run: {delete_command(name, region)}")


def _items(given: list[str] | None) -> list[str]:
    return re.findall(r"[^,\s]+", ",".join(given or ()))


def _tag(text: str) -> tuple[str, str]:
    key, sign, value = text.partition("=")
    if not sign:
        raise DeploymentError(f"--tag takes KEY=VALUE, not {quoted(text)}.")
    return key, value


def _variable(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign and name not in os.environ:
        raise DeploymentError(f"--env {quoted(name)} has no value, and this shell has no such variable.")
    return name, value if sign else os.environ[name]


def _masked(requests: dict[str, Any]) -> dict[str, Any]:
    variables = requests["CreateModel"]["PrimaryContainer"]["Environment"]
    variables.update({name: "***" for name in variables if _SECRET.search(name)})
    return requests


def status(
    name: Annotated[str, typer.Argument(help="An endpoint's name.")],
    region: Region = None,
) -> None:
    """Show an endpoint's state, instances, image and model. Exits with 1 unless it is in service."""
    from omni_sm_serve.aws.control.commands import open_account

    account = open_account(name, region)
    from omni_sm_serve.aws.control.account import as_deployment_error
    from omni_sm_serve.aws.control.live_endpoint import LiveEndpoint

    with as_deployment_error(f"describe {name}"):
        facts = LiveEndpoint.read(account, name, account.describe("Endpoint", name)).summary()
    for subject, value in facts.items():
        print(f"{subject:<15} {value}")
    raise typer.Exit(0 if facts["status"] == "InService" else 1)


def logs(
    name: Annotated[str, typer.Argument(help="An endpoint's name. It may have been deleted.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new lines, until Ctrl-C.")] = False,
    minutes: Annotated[int, typer.Option(min=0, help="How far back to begin.")] = 60,
    region: Region = None,
) -> None:
    """Print the log of an endpoint's containers, from CloudWatch."""
    from omni_sm_serve.aws.control.commands import open_account

    account = open_account(name, region)
    from omni_sm_serve.aws.control.container_log import lines

    line = None
    for line in lines(account, name, time.time() - 60 * minutes, follow=follow):
        print(line, flush=True)
    if line is None:
        print(f"Nothing was logged in the last {minutes} minutes. --minutes looks further back.", file=sys.stderr)


def delete(
    name: Annotated[str, typer.Argument(help="The name that was given to deploy.")],
    region: Region = None,
) -> None:
    """Remove an endpoint with what deploy made for it, and wait until it is gone."""
    from omni_sm_serve import aws, progress
    from omni_sm_serve.aws import sdk

    region = sdk.open_session(region).region_name
    with progress.on_stderr() as report:
        removed = aws.delete(name, region=region, on_progress=report)
    print(
        f"Removed {name} from {region}: {', '.join(removed)}."
        if removed
        else f"{region} has nothing to remove for {name}."
    )
