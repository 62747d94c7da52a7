import shlex
import signal
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from omni_sm_serve.errors import OmniError, install_hint
from omni_sm_serve.local.limits import Limits


def _positive(seconds: float) -> float:
    if not 0 < seconds < float("inf"):
        raise typer.BadParameter("It must be a number of seconds above 0.")
    return seconds


def local(
    container: Annotated[str, typer.Option(metavar="URL", help="The running container.")] = "http://127.0.0.1:8080",
    port: Annotated[int, typer.Option(min=0, max=65535, help="For boto3. 0 takes a free one.")] = 8090,
    bidi_port: Annotated[
        int, typer.Option(min=0, max=65535, help="For bidirectional streams (TLS, HTTP/2). 0 takes a free one.")
    ] = 0,
    async_output: Annotated[
        str | None,
        typer.Option(metavar="S3_URI", help="Where async results go. By default, async/ in the input's bucket."),
    ] = None,
    payload_limit: Annotated[
        int, typer.Option(min=1, help="Bytes in a request, and in a realtime reply.")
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
        raise OmniError(f"`local` needs {', '.join(missing)}. {install_hint('aws')}")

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
