"""Shows progress during a long wait: a spinner on a terminal, and an occasional line in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

# This is the type of `on_progress` in the public functions. A ProgressReporter is one.
Progress = Callable[[str], None]
# Formats a line from a message and the seconds since the wait began.
LineFormat = Callable[[str, float], str]


class ProgressReporter:
    """Reports each step that it is called with.

    A log gets a line for a new step, and again once `reminder_seconds` have passed.

    A terminal shows the latest message beside the spinner or, with `keep_steps`, a line for each step above it.
    """

    def __init__(self, console: Console, line: LineFormat, reminder_seconds: float, keep_steps: bool) -> None:
        self._console = console
        self._line = line
        self._reminder_seconds = reminder_seconds
        self._keep_steps = keep_steps
        self._started = time.monotonic()
        self._message = ""
        self._printed_step = ""
        self._printed_at = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def __call__(self, step: str, detail: str = "") -> None:
        """Reports a step. A change of only `detail`, such as a count, prints no new line."""
        self._message = f"{step}: {detail}" if detail else step
        if not self._is_line_due(step):
            return
        self._printed_step = step
        self._printed_at = self.seconds
        # This bypasses the console, which exits on a broken pipe: a closed terminal must not stop a clean-up.
        stream = sys.stderr if self._console.stderr else sys.stdout
        with contextlib.suppress(OSError):
            print(self._line(self._message, self.seconds), file=stream, flush=True)

    def caption(self, title: str) -> str:
        """Returns the text to show beside the spinner."""
        if self._keep_steps:
            return f"{self.seconds:.0f} s"
        if not self._message:
            return title
        return self._line(self._message, self.seconds)

    def _is_line_due(self, step: str) -> bool:
        is_new = step != self._printed_step
        if self._console.is_terminal:
            return is_new and self._keep_steps
        return is_new or self.seconds >= self._printed_at + self._reminder_seconds


@contextlib.contextmanager
def reporting(
    console: Console, line: LineFormat, *, title: str = "", reminder_seconds: float = 15, keep_steps: bool = False
) -> Iterator[ProgressReporter]:
    """Yields a reporter on `console`, which must write to standard output or standard error.

    The spinner shows `title` until the first step.
    """
    reporter = ProgressReporter(console, line, reminder_seconds, keep_steps)
    if not console.is_terminal:
        yield reporter
        return
    spinner = Spinner("dots", style="status.spinner")

    def frame() -> Spinner:
        spinner.update(text=Text(reporter.caption(title)))
        return spinner

    # What is printed meanwhile goes above the spinner, but standard output must not end up on standard error.
    with Live(
        console=console, get_renderable=frame, refresh_per_second=10, transient=True, redirect_stdout=not console.stderr
    ):
        yield reporter


def on_stderr() -> contextlib.AbstractContextManager[ProgressReporter]:
    """Returns a reporter that keeps each step on standard error.

    The commands that wait for AWS use it, as their steps name resources that the user may need afterwards.
    """
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    return reporting(console, _clocked, reminder_seconds=60, keep_steps=True)


def _clocked(message: str, seconds: float) -> str:
    return f"[{seconds:4.0f} s] {message}"
