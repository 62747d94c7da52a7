"""Defines the commands that run or check a server on this machine: serve, demo, doctor and local."""

import shlex
import signal
import sys
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from omni_sm_serve import tiny
from omni_sm_serve.cli.options import is_given
from omni_sm_serve.errors import OmniError, StartupError, install_hint
from omni_sm_serve.local.limits import Limits


def serve() -> None:
    """Start the engine and serve it by SageMaker's contract. Configured by SM_VLLM_* and OMNI_SM_* variables."""
    # As PID 1, a signal without a handler is dropped, so install one before the slow imports.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from omni_sm_serve.logs import configure_logging, log
    from omni_sm_serve.serve import supervisor
    from omni_sm_serve.settings import Settings

    configure_logging()
    try:
        supervisor.serve(Settings.from_env())
    except StartupError as error:
        log.critical("%s", error)
        raise typer.Exit(1) from None


Modality = StrEnum("Modality", {name: name for name in tiny.NAMES})  # type: ignore[misc]


def demo(
    context: typer.Context,
    modality: Annotated[
        Modality,
        typer.Argument(metavar="KIND", help=f"The tiny model, or what --model is like: {', '.join(tiny.NAMES)}."),
    ] = Modality["image"],
    model: Annotated[
        str | None, typer.Option(help="A real model, by path, hub id or short name, instead of the tiny one.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Where the results and the server's log go.")] = Path("demo-output"),
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The server's port. By default, a free one.")
    ] = None,
    stay: Annotated[bool, typer.Option("--stay", help="Then serve a playground, until Ctrl-C.")] = False,
    playground_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The playground's port. It implies --stay.")
    ] = None,
) -> None:
    """Serve a tiny model on the CPU, call it through /invocations and save what comes back."""
    from omni_sm_serve.cli.demo_runner import run_demo

    if port and port == playground_port:
        raise typer.BadParameter("--port and --playground-port must differ.")
    name = modality.value if is_given(context, "modality") else None
    playground_port = playground_port or (0 if stay else None)
    run_demo(name, model=model, out=out, port=port, playground_port=playground_port)


def doctor() -> None:
    """Check the packages, GPUs, settings and adapters here, and show the engine's command line. Starts nothing."""
    from omni_sm_serve.doctor.report import examine, render

    findings = list(examine())
    print(render(findings))
    if failed := [finding.subject for finding in findings if finding.level == "fail"]:
        raise StartupError(f"These checks failed: {', '.join(failed)}.")


def _positive(seconds: float) -> float:
    if not 0 < seconds < float("inf"):
        raise typer.BadParameter("It must be a number of seconds above 0.")
    return seconds


def local(
    container: Annotated[str, typer.Option(metavar="URL", help="The running container.")] = "http://127.0.0.1:8080",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for boto3. 0 takes a free one.")] = 8090,
    bidi_port: Annotated[
        int, typer.Option(min=0, max=65535, help="For bidirectional streams (TLS, HTTP/2). 0 takes a free port.")
    ] = 0,
    async_output: Annotated[
        str | None,
        typer.Option(metavar="S3_URI", help="Where async results go. By default, async/ in the input's bucket."),
    ] = None,
    payload_limit: Annotated[
        int, typer.Option(min=1, help="The most bytes in a request, and in a realtime reply.")
    ] = Limits.payload_bytes,
    timeout: Annotated[
        float, typer.Option(callback=_positive, help="Seconds for a realtime reply, or for a stream to begin.")
    ] = Limits.timeout,
    stream_timeout: Annotated[
        float, typer.Option(callback=_positive, help="Seconds for a whole response stream.")
    ] = Limits.stream_timeout,
    bidi_timeout: Annotated[
        float, typer.Option(callback=_positive, help="Seconds for a whole bidirectional stream.")
    ] = Limits.bidi_timeout,
) -> None:
    """Put SageMaker's runtime API in front of a running container, on loopback, for AWS's own clients."""
    if missing := [name for name in ("boto3", "hypercorn", "trustme") if not find_spec(name)]:
        raise OmniError(f"`local` needs {', '.join(missing)}. {install_hint('local')}")

    import uvloop

    from omni_sm_serve.local.app import create_app
    from omni_sm_serve.local.server import listening

    app = create_app(container, Limits(payload_limit, timeout, stream_timeout, bidi_timeout), async_output)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until the server has its own handler
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # or a closed terminal would leave the certificate's key
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with listening(port, bidi_port) as server:
        typer.echo(f"# SageMaker's runtime API for {container}, under any endpoint name. In the client's shell:")
        for name, value in server.environment.items():
            typer.echo(f"export {name}={shlex.quote(value)}")
        uvloop.run(server.serve(app))
