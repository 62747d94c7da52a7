import sys
import time
from typing import Annotated

import typer


def logs(
    name: Annotated[str, typer.Argument(help="An endpoint's name. It may have been deleted.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new lines, until Ctrl-C.")] = False,
    minutes: Annotated[int, typer.Option(min=0, help="How far back to begin.")] = 60,
    region: Annotated[str | None, typer.Option(help="By default, AWS's configured one.")] = None,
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
