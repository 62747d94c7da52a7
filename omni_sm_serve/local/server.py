"""Serves the app on two loopback ports: plain HTTP for boto3, and TLS with HTTP/2 for the bidirectional client."""

import asyncio
import contextlib
import os
import socket
import ssl
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hypercorn.asyncio
import hypercorn.protocol
import trustme
from h2.events import DataReceived, Event
from h2.settings import SettingCodes
from hypercorn.config import Config
from hypercorn.protocol.h2 import H2Protocol

from omni_sm_serve.errors import StartupError
from omni_sm_serve.logs import log

_HOST = "127.0.0.1"
_WINDOW_BYTES = 16 * 1024**2


@dataclass(frozen=True)
class Server:
    """Holds the two listening sockets and the certificate files, and serves an app on them."""

    plain: socket.socket
    secure: socket.socket
    certificate: Path
    trusted: Path

    @property
    def environment(self) -> dict[str, str]:
        """Returns the variables that send AWS's clients here."""
        return {
            "AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": f"http://{_HOST}:{self.plain.getsockname()[1]}",
            "AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME_HTTP2": f"https://{_HOST}:{self.secure.getsockname()[1]}",
            "SSL_CERT_FILE": str(self.trusted),
        }

    async def serve(self, app: Any, until: Callable[[], Awaitable[object]] | None = None) -> None:
        """Serves until `until` returns, or else until SIGINT or SIGTERM.

        Run it on uvloop: asyncio's loop waits for open streams.
        """
        _patch_hypercorn()
        asyncio.get_running_loop().set_exception_handler(_report_unless_hang_up)
        config = Config()
        # Hypercorn closes the descriptors that it is given.
        config.insecure_bind = [f"fd://{os.dup(self.plain.fileno())}"]
        config.bind = [f"fd://{os.dup(self.secure.fileno())}"]
        config.certfile = config.keyfile = str(self.certificate)
        config.backlog = 1024
        config.keep_alive_timeout = 620  # so that a connection is not closed just as a client reuses it
        config.graceful_timeout = 0.2
        config.max_app_queue_size = 0  # no bound: a stream that has ended with a full queue would block its connection
        config.include_server_header = False
        config.errorlog = log.getChild("hypercorn")
        config.errorlog.setLevel("WARNING")
        await hypercorn.asyncio.serve(app, config, shutdown_trigger=until, mode="asgi")


@contextlib.contextmanager
def listening(port: int, bidi_port: int) -> Iterator[Server]:
    """Binds both ports, so that connections queue until the server runs. Port 0 is any free one."""
    with (
        _listen(port, "--port") as plain,
        _listen(bidi_port, "--bidi-port") as secure,
        tempfile.TemporaryDirectory(prefix="omni-sm-local-") as folder,
    ):
        yield Server(plain, secure, *_write_certificates(Path(folder)))


def _report_unless_hang_up(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Reports an event loop error, except for a connection cut at shutdown or closed without TLS's close_notify."""
    if not isinstance(context.get("exception"), asyncio.CancelledError | ssl.SSLError | ConnectionError):
        loop.default_exception_handler(context)


def _listen(port: int, option: str) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise StartupError(f"Cannot listen on {_HOST}:{port} ({reason}). Choose another with {option}.") from None


def _write_certificates(folder: Path) -> tuple[Path, Path]:
    """Writes a certificate for 127.0.0.1, as AWS's bidirectional client speaks HTTP/2 only over TLS.

    Returns the file with the server's key and chain, and the file for SSL_CERT_FILE. The authority's key is never
    saved.
    """
    authority = trustme.CA()
    server, trusted = folder / "server.pem", folder / "trusted.pem"
    authority.issue_cert("127.0.0.1", "localhost").private_key_and_cert_chain_pem.write_to_path(str(server))
    # SSL_CERT_FILE replaces a program's trust store, so the usual authorities go in as well.
    usual = ssl.get_default_verify_paths().cafile
    trusted.write_bytes(authority.cert_pem.bytes() + (Path(usual).read_bytes() if usual else b""))
    return server, trusted


class _PatchedH2Protocol(H2Protocol):
    """Makes two changes to the HTTP/2 of Hypercorn 0.18, for which it has no settings."""

    async def initiate(self, headers: list[tuple[bytes, bytes]] | None = None, settings: bytes | None = None) -> None:
        """Enlarges the flow control window. With the default of 64 KB, AWS's client sends only about 1 MB a second."""
        await super().initiate(headers, settings)
        self.connection.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES})
        self.connection.increment_flow_control_window(_WINDOW_BYTES)
        await self._flush()

    async def _handle_events(self, events: list[Event]) -> None:
        """Discards data for a stream that has ended, for which Hypercorn would drop the whole connection.

        Such data is routine here: a caller is often still sending when the container closes its socket.
        """
        for event in events:  # one at a time, as a stream can end while an earlier event is handled
            if isinstance(event, DataReceived) and event.stream_id not in self.streams:
                self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            else:
                await super()._handle_events([event])
        await self._flush()


def _patch_hypercorn() -> None:
    vars(hypercorn.protocol)["H2Protocol"] = _PatchedH2Protocol
