"""Defines the commands that manage a SageMaker endpoint: deploy, rollback, status, logs and delete."""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated, Any

import typer

from omni_sm_serve.cli.options import Region, is_given
from omni_sm_serve.cli.signals import signals_as_ctrl_c
from omni_sm_serve.errors import CapacityError, DeploymentError, OmniError, quoted
from omni_sm_serve.progress import Progress, on_stderr

_NO_CAPACITY = 75  # EX_TEMPFAIL


class Format(StrEnum):
    CLOUDFORMATION = "cloudformation"


def deploy(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The name of the endpoint, its configuration and its model.")],
    image: Annotated[str | None, typer.Option(metavar="URI", help="The image, in ECR.")] = None,
    role: Annotated[str | None, typer.Option(metavar="ARN", help="The endpoint's execution role.")] = None,
    model: Annotated[str | None, typer.Option(help="A hub id, or a short name such as flux2-klein.")] = None,
    instance_type: Annotated[
        list[str] | None, typer.Option(help="Up to five, best first. Repeat it, or use commas.")
    ] = None,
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
    instance_count: Annotated[int, typer.Option(help="Instances to start with.")] = 1,
    min_instances: Annotated[
        int | None, typer.Option(help="Autoscaling's minimum. An async endpoint may go to 0.")
    ] = None,
    max_instances: Annotated[int | None, typer.Option(help="Autoscaling's maximum.")] = None,
    scale_target: Annotated[
        float | None, typer.Option(metavar="N", help="The requests, sockets and jobs that each instance should have.")
    ] = None,
    subnet: Annotated[list[str] | None, typer.Option(metavar="ID", help="Repeat it, or use commas.")] = None,
    security_group: Annotated[list[str] | None, typer.Option(metavar="ID", help="Repeat it, or use commas.")] = None,
    network_isolation: Annotated[
        bool, typer.Option("--network-isolation", help="Block all network calls from the container.")
    ] = False,
    kms_key: Annotated[str | None, typer.Option(metavar="KEY", help="Encrypts the volume and async results.")] = None,
    results_kms_key: Annotated[str | None, typer.Option(metavar="KEY", help="Encrypts only async results.")] = None,
    tag: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="May be repeated.")] = None,
    sns_topic: Annotated[
        str | None, typer.Option(metavar="ARN", help="The SNS topic to notify of each async result.")
    ] = None,
    startup_timeout: Annotated[int, typer.Option(help="Seconds for the download, and again for loading.")] = 3600,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A setting for the container. NAME alone takes this shell's value."),
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Change what is named on a live endpoint.")] = False,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A variable or option that the update drops.")
    ] = None,
    canary: Annotated[
        int | None, typer.Option(metavar="PERCENT", help="Try the update on this share first, and undo it on errors.")
    ] = None,
    emit: Annotated[Format | None, typer.Option(help="Print a template of it all, and call nothing.")] = None,
    region: Region = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the API calls, and change nothing.")] = False,
) -> None:
    """Create or update an endpoint, and wait for it. Exits with 75 if AWS has no capacity."""
    from omni_sm_serve import aws
    from omni_sm_serve.aws import sdk
    from omni_sm_serve.aws.control.commands import update_fields

    fields = {
        "name": name,
        "image": image,
        "role": role,
        "instance_types": _items(instance_type) or None,
        "model": model,
        "model_data": model_data,
        "async_output": async_output,
        "concurrency": concurrency,
        "instance_count": instance_count if is_given(context, "instance_count") else None,
        "startup_timeout": startup_timeout if is_given(context, "startup_timeout") else None,
        "environment": dict(map(_variable, env or [])),
        "subnets": _items(subnet) or None,
        "security_groups": _items(security_group) or None,
        "tags": dict(map(_tag, tag or [])),
        "kms_key": kms_key,
        "results_kms_key": results_kms_key,
        "network_isolation": network_isolation or None,
        "sns_topic": sns_topic,
        "min_instances": min_instances,
        "max_instances": max_instances,
        "scale_target": scale_target,
    }
    named: dict[str, Any] = {field: value for field, value in fields.items() if value is not None}
    if emit and update:
        raise typer.BadParameter("A template describes the whole endpoint, so --emit takes no --update.")
    if not update and (remove or (canary is not None and not emit)):
        raise typer.BadParameter("--remove and --canary need --update.")
    if not (update or (image and role)):
        raise typer.BadParameter("A new endpoint needs --image and --role.")
    if not update:
        deployment = aws.Deployment(**named)
        for warning in deployment.warnings():
            print(f"Warning: {warning}", file=sys.stderr)
        if emit:
            from omni_sm_serve.aws.control.cloudformation import template

            print(json.dumps(template(deployment, canary), indent=2))
            return
        if dry_run:
            with contextlib.suppress(OmniError):  # a dry run works without any AWS configuration
                region = sdk.open_session(region).region_name
            _print_calls(deployment.requests(region))
            return
    region = sdk.open_session(region).region_name
    with _waiting() as report:
        if update:
            names = _items(remove)
            calls = update_fields(
                named, remove=names, canary=canary, region=region, on_progress=report, dry_run=dry_run
            )
        else:
            aws.deploy(deployment, region=region, on_progress=report)
    if dry_run:
        _print_calls(calls)
        return
    from omni_sm_serve.aws.control.lifecycle import delete_command  # needs boto3

    print(f"{name} is in service. It costs money until you run: {delete_command(name, region)}")


def rollback(name: Annotated[str, typer.Argument(help="An endpoint's name.")], region: Region = None) -> None:
    """Return an endpoint to what it ran before its last update, and wait for that."""
    from omni_sm_serve import aws

    with _waiting() as report:
        aws.rollback(name, region=region, on_progress=report)
    print(f"{name} runs as it did before its last update.")


@contextlib.contextmanager
def _waiting() -> Iterator[Progress]:
    """Shows progress, lets any signal start the clean-up, and gives a lack of capacity its own exit code."""
    try:
        with signals_as_ctrl_c(), on_stderr() as report:
            yield report
    except CapacityError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(_NO_CAPACITY) from None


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


def _print_calls(calls: dict[str, Any]) -> None:
    from omni_sm_serve.aws.control.calls import secret_names

    variables = calls["CreateModel"]["PrimaryContainer"]["Environment"] if calls else {}
    variables.update(dict.fromkeys(secret_names(variables), "***"))
    print(json.dumps(calls, indent=2))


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
        facts = LiveEndpoint.read(account, name, account.describe("Endpoint", name)).summary(account)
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
    from omni_sm_serve import aws
    from omni_sm_serve.aws import sdk

    region = sdk.open_session(region).region_name
    with on_stderr() as report:
        removed = aws.delete(name, region=region, on_progress=report)
    print(
        f"Removed {name} from {region}: {', '.join(removed)}."
        if removed
        else f"{region} has nothing to remove for {name}."
    )
