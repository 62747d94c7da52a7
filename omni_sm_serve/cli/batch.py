from pathlib import Path
from typing import Annotated

import typer

from omni_sm_serve.cli import _target_options as options
from omni_sm_serve.cli._signals import ending_as_by_ctrl_c
from omni_sm_serve.errors import InvocationError


def batch(
    target: options.Target,
    route: options.RoutePath,
    file: Annotated[Path, typer.Argument(help="JSON Lines: one request's body on each line, with an optional id.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the results and manifest.jsonl.")],
    concurrency: Annotated[int, typer.Option(min=1, max=1000, help="Requests at once.")] = 4,
    mode: options.KindOption = options.EndpointKind.realtime,
    attributes: options.MoreAttributes = "",
    s3_input: options.S3Input = None,
    timeout: options.Timeout = 3600,
    region: options.Region = None,
    api_key: options.ApiKey = None,
    component: options.Component = None,
) -> None:
    """Send a file of requests, and save each result. Run it again to do what is missing."""
    from omni_sm_serve.aws import Client
    from omni_sm_serve.batch import display, manifest
    from omni_sm_serve.batch.lines import read_lines
    from omni_sm_serve.batch.run import BatchRun
    from omni_sm_serve.batch.sender import Sender

    options.check_is_local(out)
    options.check_s3_input(s3_input, mode)
    client = Client(target, region=region, timeout=timeout, api_key=api_key, component=component)
    has_queue = mode is options.EndpointKind.asynchronous and "://" not in target
    sender = Sender(client, has_queue=has_queue, s3_input=s3_input, timeout=timeout)
    lines = read_lines(file, route, attributes, component)
    with ending_as_by_ctrl_c(), manifest.opened(out, lines, target) as results:
        if others := results.other_targets():
            display.say(f"The results of {', '.join(others)} in {out} count as done. For new ones, change --out.")
        run = BatchRun(lines, results, sender, display.say)
        try:
            run.start(concurrency)
            display.watch(run)
        except KeyboardInterrupt:
            sender.stopping.set()
            display.say("Waiting for the requests under way. A second Ctrl-C drops them.")
            display.watch(run)
            raise
        finally:
            print(f"{display.summary(run)}. See {results.path}")
    if run.obstacle:
        raise InvocationError(f"{run.obstacle}\nThe same command goes on from here.")
    raise typer.Exit(run.done < run.total)
