"""Defines the commands that run a suite file: smoke and bench."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from omni_sm_serve.cli.options import Region
from omni_sm_serve.cli.signals import signals_as_ctrl_c
from omni_sm_serve.errors import OmniError, install_hint

if TYPE_CHECKING:
    from omni_sm_serve.suite.loader import E
    from omni_sm_serve.suite.runner import EntryRunner
    from omni_sm_serve.suite.targets import Target

DEFAULT_TIMEOUT = 900.0

File = Annotated[Path, typer.Argument(metavar="FILE", help="The suite, in YAML.", show_default=False)]
Url = Annotated[str | None, typer.Option("--url", metavar="URL", help="Send every entry to this running container.")]
EndpointName = Annotated[str | None, typer.Option(metavar="NAME", help="Send every entry to this SageMaker endpoint.")]
ModelsFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", exists=True, file_okay=False, help="Start `serve` on each entry's model in DIR."),
]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this entry. May be repeated.")]
ListOnly = Annotated[bool, typer.Option("--list", help="Check the file and list its entries. Nothing is sent.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON. The table then goes to standard error.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="The longest wait for a reply or a video job.")]


def require_extra() -> None:
    if not find_spec("yaml"):
        raise OmniError(f"Suites need pyyaml. {install_hint('suite')}")


@dataclass(frozen=True)
class SuiteOptions:
    """Holds the options that smoke and bench share."""

    file: Path
    url: str | None
    endpoint: str | None
    models: Path | None
    only: list[str] | None
    list_only: bool
    as_json: bool
    region: str | None
    timeout: float

    def execute(self, kind: "type[E]", perform: "EntryRunner[E]") -> None:
        """Loads the suite, lists or runs its entries, prints the report, and exits with the run's status."""
        from rich.console import Console

        from omni_sm_serve.suite import loader, report, results, runner

        listed = loader.load(self.file, kind, self.only or ())
        if isinstance(sys.stdout, io.TextIOWrapper):  # so that the report also prints in an ASCII locale
            sys.stdout.reconfigure(errors="backslashreplace")
        console = Console(stderr=self.as_json, highlight=False)
        if self.list_only:
            rows = report.listing(listed)
            report.print_list(console, rows)
            self._print_json({"entries": rows})
            return
        with signals_as_ctrl_c(), contextlib.closing(self._target()) as target:
            plan = runner.Plan(target, self.file.parent, self.region, self.timeout)
            outcome = runner.run(listed, perform, plan, Console(stderr=True, highlight=False))
        report.print_results(console, outcome)
        self._print_json(report.as_json(outcome))
        raise typer.Exit(results.exit_status(outcome))

    def _target(self) -> "Target":
        from omni_sm_serve.suite import targets

        if sum(map(bool, (self.url, self.endpoint, self.models))) != 1:
            raise typer.BadParameter("Give exactly one of --url, --endpoint and --models.")
        if not 0 < self.timeout < 1e9:
            raise typer.BadParameter("It must be a number of seconds above 0.", param_hint="--timeout")
        if self.models:
            return targets.LaunchedTarget(self.models, self.timeout)
        if self.url and "://" not in self.url:  # the client would take it for an endpoint's name
            raise typer.BadParameter("It must be a URL, such as http://127.0.0.1:8080.", param_hint="--url")
        if self.endpoint and "://" in self.endpoint:
            raise typer.BadParameter("It must be an endpoint's name. A URL goes in --url.", param_hint="--endpoint")
        return targets.RunningTarget(self.url or self.endpoint or "", self.region, self.timeout)

    def _print_json(self, document: object) -> None:
        if self.as_json:
            typer.echo(json.dumps(document, indent=2))


def smoke(
    file: File,
    url: Url = None,
    endpoint: EndpointName = None,
    models: ModelsFolder = None,
    only: Only = None,
    list_only: ListOnly = False,
    as_json: AsJson = False,
    region: Region = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Send each smoke-test entry of a suite once, and check that the reply is right and its media decodes.

    Exits with 0 if all entries passed, 1 if any failed, and 3 if none failed but some were skipped.
    """
    require_extra()
    from omni_sm_serve.suite.entries import SmokeEntry
    from omni_sm_serve.suite.smoke import run_smoke

    SuiteOptions(file, url, endpoint, models, only, list_only, as_json, region, timeout).execute(SmokeEntry, run_smoke)


def bench(
    file: File,
    url: Url = None,
    endpoint: EndpointName = None,
    models: ModelsFolder = None,
    only: Only = None,
    list_only: ListOnly = False,
    as_json: AsJson = False,
    region: Region = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run each benchmark entry of a suite, and compare what is measured with the entry's thresholds.

    Exits with 0 if all entries passed, 1 if any failed, and 3 if none failed but some were skipped.
    """
    require_extra()
    from omni_sm_serve.suite.bench import run_bench
    from omni_sm_serve.suite.entries import BenchEntry

    SuiteOptions(file, url, endpoint, models, only, list_only, as_json, region, timeout).execute(BenchEntry, run_bench)
