"""Defines the command line. Each command imports what it needs when it runs, so that --help is quick."""

import sys
from typing import Annotated

import typer

from omni_sm_serve import __version__
from omni_sm_serve.cli.calling import batch, invoke, proxy
from omni_sm_serve.cli.endpoints import delete, deploy, logs, rollback, status
from omni_sm_serve.cli.packaging import package
from omni_sm_serve.cli.serving import demo, doctor, local, serve
from omni_sm_serve.cli.suites import bench, smoke
from omni_sm_serve.errors import OmniError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    *(serve, demo, doctor, local),
    *(invoke, batch, proxy),
    *(package, deploy, rollback, status, logs, delete),
    *(smoke, bench),
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"omni-sm-serve {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run vLLM-Omni on Amazon SageMaker."""


def main() -> None:
    try:
        app(prog_name="omni-sm-serve")
    except OmniError as error:
        sys.exit(f"Error: {error}")
