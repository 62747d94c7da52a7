"""Progress: a spinner on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from omni_sm_serve.aws.sdk import Progress

_LINE_SECONDS = 15


@contextlib.contextmanager
def progress(console: Console, title: str) -> Iterator[Progress]:
    """Yields the function to tell. A message is a step's name, and may go on after a colon."""
    started = time.monotonic()
    printed_step, printed_at = "", started

    def report(message: str) -> None:
        nonlocal printed_step, printed_at
        now, step = time.monotonic(), message.partition(":")[0]
        line = Text(f"{title}: {message} ({now - started:.0f} s)")
        status.update(line)
        if not console.is_terminal and (step != printed_step or now >= printed_at + _LINE_SECONDS):
            console.print(line, soft_wrap=True)
            printed_step, printed_at = step, now

    with console.status(Text(title)) as status:
        yield report
