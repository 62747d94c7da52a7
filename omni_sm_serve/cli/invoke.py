import itertools
import json
import os
import sys
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from omni_sm_serve.cli import _target_options as options
from omni_sm_serve.errors import InvocationError

if TYPE_CHECKING:
    from omni_sm_serve.aws import Result


class Mode(StrEnum):
    realtime = "realtime"
    stream = "stream"
    asynchronous = "async"
    bidi = "bidi"


def invoke(
    target: options.Target,
    route: options.RoutePath,
    fields: Annotated[list[str] | None, typer.Argument(help="NAME=TEXT, NAME:=JSON or NAME=@FILE.")] = None,
    mode: Annotated[Mode | None, typer.Option(help="By default realtime, or bidi for a socket's route.")] = None,
    body: Annotated[str | None, typer.Option(help="JSON, @FILE, or - for standard input.")] = None,
    attributes: options.MoreAttributes = "",
    out: Annotated[Path | None, typer.Option(help="Where media goes. By default, a new file named output.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the reply's JSON, without its media.")] = False,
    s3_input: options.S3Input = None,
    timeout: options.Timeout = 3600,
    region: options.Region = None,
    api_key: options.ApiKey = None,
    component: options.Component = None,
) -> None:
    """Make one call to an endpoint or a container, and save the result."""
    from omni_sm_serve import progress
    from omni_sm_serve.aws import Client
    from omni_sm_serve.aws.runtime.client import path_of
    from omni_sm_serve.cli._fields import compose_body
    from omni_sm_serve.protocol.routes import VIDEO, VIDEO_JOBS, WS_ALLOWED_PATHS

    if "=" in route.partition("?")[0]:
        raise InvocationError("The route comes before the fields: invoke TARGET /v1/audio/speech input=Hello")
    mode = mode or (Mode.bidi if path_of(route) in WS_ALLOWED_PATHS else Mode.realtime)
    if attributes and mode is Mode.bidi:
        raise InvocationError("SageMaker gives a bidirectional stream no custom attributes. Use the messages' fields.")
    options.check_s3_input(s3_input, mode)
    if out:
        _check_writable(out)
    request = compose_body(body, fields or [])
    client = Client(target, region=region, timeout=timeout, api_key=api_key, component=component)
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
    """Before the GPU is used."""
    options.check_is_local(out)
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
