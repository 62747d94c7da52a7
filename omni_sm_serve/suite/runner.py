"""Runs entries one after another. No entry's failure stops the next."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from omni_sm_serve.errors import OmniError
from omni_sm_serve.progress import ProgressReporter, reporting
from omni_sm_serve.suite.calls import Caller
from omni_sm_serve.suite.loader import E, GroupedEntry
from omni_sm_serve.suite.payloads import with_fixtures
from omni_sm_serve.suite.report import STYLES
from omni_sm_serve.suite.results import EntryResult, Findings, SkipError, Status
from omni_sm_serve.suite.targets import Target

EntryRunner = Callable[[E, dict[str, Any], Caller, ProgressReporter], Findings]


@dataclass(frozen=True)
class Plan:
    """Holds what all entries of a run share."""

    target: Target
    folder: Path  # a fixture's path is relative to this
    region: str | None
    timeout: float


def run(listed: Sequence[GroupedEntry[E]], perform: EntryRunner[E], plan: Plan, console: Console) -> list[EntryResult]:
    """Runs each entry, and returns the results. After Ctrl-C, the unfinished entries count as skipped."""
    results: list[EntryResult] = []
    with contextlib.suppress(KeyboardInterrupt):
        for number, item in enumerate(listed, 1):
            title = f"[{number}/{len(listed)}] {item.entry.name}"
            with reporting(console, functools.partial(_progress_line, title), title=title) as report:
                result = _run_entry(item, perform, plan, report)
                results.append(result)
            console.print(Text.assemble(f"{title}: ", (result.status, STYLES[result.status])), soft_wrap=True)
    for item in listed[len(results) :]:
        results.append(EntryResult(item.entry.name, item.group, Status.SKIPPED, messages=["Interrupted."]))
    return results


def _progress_line(title: str, message: str, seconds: float) -> str:
    return f"{title}: {message} ({seconds:.0f} s)"


def _run_entry(item: GroupedEntry[E], perform: EntryRunner[E], plan: Plan, report: ProgressReporter) -> EntryResult:
    entry = item.entry
    try:
        # Look for the model and the fixtures first, as starting a server takes minutes.
        plan.target.check(entry)
        fields = with_fixtures(entry.request, plan.folder, plan.region)
        with Caller(plan.target.client_for(entry, report), plan.timeout) as caller:
            found = perform(entry, fields, caller, report)
    except OmniError as error:
        status = Status.SKIPPED if isinstance(error, SkipError) else Status.FAILED
        return EntryResult(entry.name, item.group, status, messages=[str(error)])
    return EntryResult(entry.name, item.group, found.status, found.checks, found.problems)
