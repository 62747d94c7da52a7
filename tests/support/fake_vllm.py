"""`omni-sm-serve serve` as a process of its own, with the fake engine in the place of `vllm`."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.servers import Client, wait_until

_MAIN = """
import sys, uvicorn
from benchmarks.apps import engine
port = int(sys.argv[sys.argv.index("--port") + 1])
uvicorn.run(engine, port=port, interface="asgi3", lifespan="off", log_level="error", timeout_keep_alive=3600)
"""
_FILES = {
    "vllm/__init__.py": "",
    "vllm_omni-0.28.0.dist-info/METADATA": "Name: vllm-omni\nVersion: 0.28.0\n",
}


@contextlib.contextmanager
def launched(folder, stdout=subprocess.DEVNULL, prelude="", wrapper=(), **variables):
    """Yields the process and a client. The engine runs `prelude` first. `wrapper` goes before the command."""
    for name, text in (_FILES | {"vllm/entrypoints/cli/main.py": prelude + _MAIN}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    # Bound but not listening: `serve` can take the port, and the kernel gives it to nobody else meanwhile.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    environment = {
        "PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}",
        "SM_VLLM_MODEL": "org/model",
        "SM_VLLM_HOST": "127.0.0.1",
        "SM_VLLM_PORT": str(port),
        "OMNI_SM_WARMUP": "off",
    }
    command = [*wrapper, sys.executable, "-m", "omni_sm_serve", "serve"]
    with (
        reserved,
        subprocess.Popen(command, env=os.environ | environment | variables, stdout=stdout) as process,
        Client(f"http://127.0.0.1:{port}") as client,
    ):
        try:
            yield process, client
        finally:
            process.kill()


@contextlib.contextmanager
def serving(*arguments, **variables):
    """Like `launched`, once /ping is 200."""
    with launched(*arguments, **variables) as (process, client):

        def is_ready():
            assert process.poll() is None, "serve has exited"
            with contextlib.suppress(httpx.TransportError):
                return client.get("/ping").status_code == 200

        wait_until(is_ready, 60)
        yield process, client
