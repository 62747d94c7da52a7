"""Serves the proxy on loopback."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator

import uvicorn

from omni_sm_serve.errors import StartupError
from omni_sm_serve.protocol import limits
from omni_sm_serve.proxy.app import Proxy

_HOST = "127.0.0.1"


@contextlib.contextmanager
def serving(proxy: Proxy, port: int) -> Iterator[str]:
    """Serves the proxy from a thread, and yields its URL.

    Port 0 is any free one. The thread is a daemon, so no call in progress delays the exit.
    """
    try:
        listener = socket.create_server((_HOST, port), backlog=1024)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise StartupError(f"Cannot listen on {_HOST}:{port} ({reason}). Choose another port.") from None
    config = uvicorn.Config(
        proxy,
        lifespan="off",
        log_config=None,
        timeout_keep_alive=620,
        ws="websockets-sansio",
        ws_max_size=limits.SOCKET_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # a pong cannot pass a message that waits for the target
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    address = f"http://{_HOST}:{listener.getsockname()[1]}"
    thread.start()
    try:
        yield address
    finally:
        server.should_exit = True
        thread.join(1)
