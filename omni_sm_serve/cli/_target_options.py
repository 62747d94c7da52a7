"""The options that invoke, batch and proxy share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from omni_sm_serve.errors import InvocationError

Target = Annotated[str, typer.Argument(help="An endpoint's name, or a container's URL.")]
RoutePath = Annotated[str, typer.Argument(help="The engine's path, such as /v1/images/generations.")]
MoreAttributes = Annotated[str, typer.Option(help="More custom attributes, such as adapter=ink.")]
S3Input = Annotated[
    str | None, typer.Option(metavar="S3_URI", help="For async: where to upload a request over 128,000 bytes.")
]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for a reply, or for its next part.")]
Region = Annotated[str | None, typer.Option(help="By default, AWS's configured one.")]
ApiKey = Annotated[str | None, typer.Option(envvar="SM_VLLM_API_KEY", help="For a container that has one.")]
Component = Annotated[str | None, typer.Option(metavar="NAME", help="An inference component of the endpoint.")]


class EndpointKind(StrEnum):
    realtime = "realtime"
    asynchronous = "async"


KindOption = Annotated[EndpointKind, typer.Option(help="How the endpoint takes requests.")]


def check_s3_input(s3_input: str | None, mode: str) -> None:
    if s3_input and mode != "async":
        raise InvocationError("--s3-input applies only to --mode async.")


def check_is_local(out: Path) -> None:
    if out.parts[:1] == ("s3:",):
        raise InvocationError(
            "--out names a place on this machine. To have the endpoint write to S3, use "
            "--attributes output=s3://BUCKET/FOLDER/, which needs OMNI_SM_S3_PREFIXES on the endpoint."
        )
