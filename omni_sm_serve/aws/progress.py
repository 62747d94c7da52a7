"""Showing a long wait on standard error, for the commands."""

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress as Bar
from rich.progress import SpinnerColumn, TimeElapsedColumn

from omni_sm_serve.aws.sdk import Progress

_REMINDER_SECONDS = 60


@contextlib.contextmanager
def shown() -> Iterator[Progress]:
    """Each new message gets a line. A terminal also has a running clock; a log gets a reminder now and then."""
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    started = time.monotonic()
    last = ("", started)

    def report(message: str) -> None:
        nonlocal last
        now = time.monotonic()
        if message != last[0] or (not console.is_terminal and now >= last[1] + _REMINDER_SECONDS):
            last = (message, now)
            with contextlib.suppress(OSError):  # a terminal that has gone must not stop a clean-up
                print(f"[{now - started:4.0f} s] {message}", file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        if console.is_terminal:
            clock = Bar(SpinnerColumn(), TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False)
            stack.enter_context(clock).add_task("", total=None)
        yield report
