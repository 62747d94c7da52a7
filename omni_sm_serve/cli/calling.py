"""Defines the commands that call an endpoint or a container: invoke, batch and proxy."""

import contextlib
import itertools
import json
import os
import re
import shlex
import sys
import tempfile
import threading
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from omni_sm_serve.cli.options import Region
from omni_sm_serve.cli.signals import signals_as_ctrl_c
from omni_sm_serve.errors import InvocationError

if TYPE_CHECKING:
    from omni_sm_serve.aws import Result

Target = Annotated[str, typer.Argument(help="An endpoint's name, or a container's URL.")]
RoutePath = Annotated[str, typer.Argument(help="The engine's path, such as /v1/images/generations.")]
MoreAttributes = Annotated[str, typer.Option(help="More custom attributes, such as adapter=ink.")]
S3Input = Annotated[
    str | None, typer.Option(metavar="S3_URI", help="For async: where to upload a request over 128,000 bytes.")
]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for a reply, or for its next part.")]
ApiKey = Annotated[str | None, typer.Option(envvar="SM_VLLM_API_KEY", help="The container's API key, if it has one.")]
Component = Annotated[str | None, typer.Option(metavar="NAME", help="An inference component of the endpoint.")]
Tenant = Annotated[str | None, typer.Option(metavar="NAME", help="The customer for whom the calls are made.")]


class EndpointKind(StrEnum):
    realtime = "realtime"
    asynchronous = "async"


KindOption = Annotated[EndpointKind, typer.Option(help="How the endpoint takes requests.")]


def _check_s3_input(s3_input: str | None, mode: str) -> None:
    if s3_input and mode != "async":
        raise InvocationError("--s3-input applies only to --mode async.")


def _check_is_local(out: Path) -> None:
    if out.parts[:1] == ("s3:",):
        raise InvocationError(
            "--out must be a path on this machine. To have the endpoint write to S3, use "
            "--attributes output=s3://BUCKET/FOLDER/, which needs OMNI_SM_S3_PREFIXES on the endpoint."
        )


class Mode(StrEnum):
    realtime = "realtime"
    stream = "stream"
    asynchronous = "async"
    bidi = "bidi"


def invoke(
    target: Target,
    route: RoutePath,
    fields: Annotated[list[str] | None, typer.Argument(help="NAME=TEXT, NAME:=JSON or NAME=@FILE.")] = None,
    mode: Annotated[Mode | None, typer.Option(help="By default realtime, or bidi for a socket's route.")] = None,
    body: Annotated[str | None, typer.Option(help="JSON, @FILE, or - for standard input.")] = None,
    attributes: MoreAttributes = "",
    out: Annotated[Path | None, typer.Option(help="Where media goes. By default, a new file named output.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the reply's JSON, without its media.")] = False,
    s3_input: S3Input = None,
    timeout: Timeout = 3600,
    region: Region = None,
    api_key: ApiKey = None,
    component: Component = None,
    tenant: Tenant = None,
) -> None:
    """Make one call to an endpoint or a container, and save the result."""
    from omni_sm_serve import progress
    from omni_sm_serve.aws import Client
    from omni_sm_serve.aws.runtime.client import path_of
    from omni_sm_serve.cli.request_body import compose_body
    from omni_sm_serve.protocol.routes import VIDEO, VIDEO_JOBS, WS_ALLOWED_PATHS

    if "=" in route.partition("?")[0]:
        raise InvocationError("The route comes before the fields: invoke TARGET /v1/audio/speech input=Hello")
    mode = mode or (Mode.bidi if path_of(route) in WS_ALLOWED_PATHS else Mode.realtime)
    if attributes and mode is Mode.bidi:
        raise InvocationError("SageMaker gives a bidirectional stream no custom attributes. Use the messages' fields.")
    _check_s3_input(s3_input, mode)
    if out:
        _check_writable(out)
    request = compose_body(body, fields or [])
    client = Client(target, region=region, timeout=timeout, api_key=api_key, component=component, tenant=tenant)
    on_text = None if as_json else _print_piece
    wants_video = out and request and path_of(route) == VIDEO_JOBS.path
    if mode is Mode.bidi:
        result = client.converse(route, request, on_text=on_text)
    elif isinstance(request, list):
        raise InvocationError("A list of messages needs --mode bidi. The other modes take a JSON object.")
    elif wants_video and mode is not Mode.asynchronous:
        job = client.submit(route, request, attributes=attributes)
        with progress.on_stderr() as report:
            report(f"The video will be at {job.location}")
            result = job.result(on_progress=lambda message: report(*message.rsplit(": ", 1)))
    elif mode is Mode.stream:
        result = client.invoke_stream(route, request, attributes=attributes, on_text=on_text)
    elif mode is Mode.asynchronous:
        route = VIDEO.path if wants_video else route  # the async request is the job
        with progress.on_stderr() as report:
            result = client.invoke_async(route, request, attributes=attributes, s3_input=s3_input, on_progress=report)
    else:
        result = client.invoke(route, request, attributes=attributes)

    if result.ignored:
        print(f"Ignored by the server: {', '.join(result.ignored)}. /openapi.json lists the fields.", file=sys.stderr)
    if result.truncated:
        print("Truncated: the speech reached max_new_tokens before the text's end.", file=sys.stderr)
    _save(result, out)
    if as_json or not (result.text or result.media):
        for document in result.documents:
            print(json.dumps(document, ensure_ascii=False))
    elif result.text:
        print("" if mode in (Mode.stream, Mode.bidi) else result.text)
    if result.failures:
        raise InvocationError("\n".join(result.failures))


def _print_piece(text: str) -> None:
    print(text, end="", flush=True)


def _check_writable(out: Path) -> None:
    """Raises if `out` cannot be written, so that no GPU time is spent on a result that would be lost."""
    _check_is_local(out)
    try:
        if out.is_dir():
            raise InvocationError(f"--out {out} is a directory. Name a file in it.")
        writable = out.parent.is_dir() and os.access(out if out.exists() else out.parent, os.W_OK)
    except OSError as error:
        raise InvocationError(f"--out {out} cannot be written: {error.strerror}.") from None
    if not writable:
        raise InvocationError(f"--out {out} cannot be written. Check that its directory exists and is writable.")


def _save(result: "Result", out: Path | None) -> None:
    if not result.media:
        if out:
            print(f"The reply holds no media, so {out} was not written.", file=sys.stderr)
        return
    try:
        files = result.save(out or _unused_name())
    except OSError as error:
        try:
            files = result.save(Path(tempfile.mkdtemp(prefix="omni-sm-serve-"), "output"))
        except OSError:
            raise InvocationError(f"Could not save the result: {error}") from None
        raise InvocationError(f"Could not save the result there: {error}. It is in {files[0].parent}.") from None
    for file, item in zip(files, result.media, strict=True):
        print(f"Saved {file} ({item.content_type}, {len(item.data):,} bytes)", file=sys.stderr)


def _unused_name() -> str:
    names = (f"output{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not any(Path().glob(f"{name}[.-]*")))


def batch(
    target: Target,
    route: RoutePath,
    file: Annotated[Path, typer.Argument(help="JSON Lines: one request's body on each line, with an optional id.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results and manifest.jsonl.")],
    concurrency: Annotated[int, typer.Option(min=1, max=1000, help="The number of concurrent requests.")] = 4,
    mode: KindOption = EndpointKind.realtime,
    attributes: MoreAttributes = "",
    s3_input: S3Input = None,
    timeout: Timeout = 3600,
    region: Region = None,
    api_key: ApiKey = None,
    component: Component = None,
    tenant: Tenant = None,
) -> None:
    """Send a file of requests, and save each result. Run it again to do what is missing."""
    from omni_sm_serve.aws import Client
    from omni_sm_serve.batch import display, manifest
    from omni_sm_serve.batch.lines import read_lines
    from omni_sm_serve.batch.run import BatchRun
    from omni_sm_serve.batch.sender import Sender

    _check_is_local(out)
    _check_s3_input(s3_input, mode)
    client = Client(target, region=region, timeout=timeout, api_key=api_key, component=component, tenant=tenant)
    has_queue = mode is EndpointKind.asynchronous and "://" not in target
    sender = Sender(client, has_queue=has_queue, s3_input=s3_input, timeout=timeout)
    lines = read_lines(file, route, attributes, component, tenant)
    with signals_as_ctrl_c(), manifest.opened(out, lines, target) as results:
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
    if run.stop_reason:
        raise InvocationError(f"{run.stop_reason}\nRun the same command again to resume.")
    raise typer.Exit(run.done < run.total)


def proxy(
    target: Target,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. 0 takes a free one.")] = 8000,
    key: Annotated[
        str | None, typer.Option(help="The key that callers must send, or 'none'. By default it is random.")
    ] = None,
    mode: KindOption = EndpointKind.realtime,
    s3_input: S3Input = None,
    timeout: Timeout = 3600,
    region: Region = None,
    api_key: ApiKey = None,
    component: Component = None,
    tenant: Tenant = None,
) -> None:
    """Serve OpenAI's API and a playground on this machine, in front of an endpoint or a container."""
    from omni_sm_serve.aws import Client
    from omni_sm_serve.proxy.app import Proxy, Upstream, new_key
    from omni_sm_serve.proxy.server import serving

    _check_s3_input(s3_input, mode)
    client = Client(target, region=region, timeout=timeout, api_key=api_key, component=component, tenant=tenant)
    upstream = Upstream(target, mode is EndpointKind.asynchronous, s3_input, region, component, tenant, bool(api_key))
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise typer.BadParameter("It takes printable ASCII without spaces, or 'none'.", param_hint="--key")
    key = None if key == "none" else key or new_key()
    app = Proxy(client, upstream, key)
    with contextlib.suppress(KeyboardInterrupt), signals_as_ctrl_c(), serving(app, port) as url:
        print(f"Playground: {app.playground_at(url)}")
        variables = f"OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={shlex.quote(key or 'unused')}"
        print(f"For OpenAI's clients: export {variables}", flush=True)
        threading.Event().wait()
