"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

import sys
from typing import Annotated

import typer

from omni_sm_serve import __version__
from omni_sm_serve.cli.batch import batch
from omni_sm_serve.cli.bench import bench
from omni_sm_serve.cli.delete import delete
from omni_sm_serve.cli.demo import demo
from omni_sm_serve.cli.deploy import deploy
from omni_sm_serve.cli.doctor import doctor
from omni_sm_serve.cli.invoke import invoke
from omni_sm_serve.cli.local import local
from omni_sm_serve.cli.logs import logs
from omni_sm_serve.cli.proxy import proxy
from omni_sm_serve.cli.serve import serve
from omni_sm_serve.cli.smoke import smoke
from omni_sm_serve.cli.status import status
from omni_sm_serve.errors import OmniError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (serve, demo, doctor, local, invoke, batch, proxy, deploy, status, logs, delete, smoke, bench):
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
