"""Runs `serve` as a child process on loopback, for the demo, suites and tests."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import httpx

from omni_sm_serve.engine.process import free_port
from omni_sm_serve.errors import StartupError

_SERVE = (sys.executable, "-m", "omni_sm_serve", "serve")


class LaunchedServer:
    """Starts a server at once, and stops it at the end of the `with` block.

    `settings` are added to this process's environment.
    """

    def __init__(
        self, settings: Mapping[str, str], log: Path, *, port: int | None = None, command: Sequence[str] = _SERVE
    ) -> None:
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = log
        address = {"SM_VLLM_HOST": "127.0.0.1", "SAGEMAKER_BIND_TO_PORT": str(self.port)}
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, **settings, **address},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def wait_until_ready(self, seconds: float = 3600, on_phase: Callable[[str], None] = lambda _: None) -> None:
        deadline = time.monotonic() + seconds
        with httpx.Client(trust_env=False) as client:
            while self.process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError, ValueError, LookupError):
                    ping = client.get(f"{self.url}/ping")
                    if ping.status_code == 200:
                        return
                    on_phase(ping.json()["phase"])
                time.sleep(0.1)
        cause = self.last_message() if self.process.poll() is not None else f"It was not ready after {seconds:g} s."
        raise StartupError(f"The server did not start. {cause} Its log is {self.log}")

    def last_message(self) -> str:
        line = self.log.read_text(errors="replace").rstrip().rpartition("\n")[2]
        try:
            return str(json.loads(line)["message"])
        except (ValueError, LookupError, TypeError):
            return line

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
