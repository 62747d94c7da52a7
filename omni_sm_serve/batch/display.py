"""Shows a run's progress: a bar on a terminal, and an occasional line in a log."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from omni_sm_serve.batch.run import BatchRun

_LINE_SECONDS = 15.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def watch(run: BatchRun) -> None:
    """Shows the progress until the run has ended."""
    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # or rich 13 prints an empty line for a bar that is off
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=run.total, completed=run.done + run.failed)
        line_due = time.monotonic() + _LINE_SECONDS
        while run.is_running:
            delay = run.sender.delay
            state = f"{run.failed} failed"
            if delay:
                state += ", told to wait"
            bar.update(task, completed=run.done + run.failed, description=state)
            if not console.is_terminal and time.monotonic() > line_due:
                line_due += _LINE_SECONDS
                say(f"{run.done} of {run.total} done, {state}. {delay or ''}".strip())
            time.sleep(0.05)


def summary(run: BatchRun) -> str:
    counts = {"of them in an earlier run": run.done_before, "failed": run.failed}
    counts["left"] = run.total - run.done - run.failed
    return ", ".join([f"{run.done} of {run.total} done", *(f"{n} {what}" for what, n in counts.items() if n)])
