"""Starts the engine in a process group, relays its log, and makes sure that the group is killed when we exit."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO

from omni_sm_serve.engine.causes import Causes
from omni_sm_serve.engine.command import Command
from omni_sm_serve.engine.log_filter import LogFilter
from omni_sm_serve.logs import output

_COLOUR = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
# This script kills the group once its input closes, which happens however we exit, SIGKILL included.
_KEEPER = 'trap "" TERM INT HUP; read -r _; kill -9 "-$1" 2>/dev/null; rm -rf -- "$2"'
_POLL_SECONDS = 0.1
_BUSY_FRACTION = 0.1  # of one core


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


class EngineProcess:
    def __init__(self, command: Command, scratch: str) -> None:
        self._secrets = [secret.encode() for secret in command.secrets]
        self.causes = Causes()
        self.log_filter = LogFilter(command.environment)
        self._cpu_seen = (time.monotonic(), 0.0)
        for link, target in command.links.items():
            os.symlink(target, link)
        # The module behind the `vllm` script, so that it is this environment's whatever PATH says. With -P the
        # working directory is not imported from.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *command.arguments],
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, "keeper", str(self.pid), scratch],
            env={"PATH": os.defpath},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._relay_log, args=[self._process.stdout], daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    async def wait(self) -> str:
        """Waits for the engine to exit, and returns a sentence that says how it did."""
        while (code := self._process.poll()) is None:
            self._reap_orphans()
            await asyncio.sleep(_POLL_SECONDS)
        return f"The engine exited with status {code}." if code >= 0 else f"The engine was killed by signal {-code}."

    def busy(self) -> bool:
        """Returns whether the API process has used the CPU since the last call. A frozen or deadlocked one has not."""
        try:
            ticks = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        except OSError:
            return False
        (then, before), now, used = self._cpu_seen, time.monotonic(), sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        self._cpu_seen = (now, used)
        return used - before > _BUSY_FRACTION * (now - then)

    def stop(self, seconds: float) -> None:
        """Sends SIGTERM, waits up to `seconds`, and then kills the whole group. It blocks."""
        if self._keeper.returncode is not None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        # The leader goes first, so that Python's resource tracker can remove its semaphores. It then closes the log.
        self._process.kill()
        self._reader.join(0.5)
        self._keeper.communicate()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process inside a GPU driver can be slow to die
            self._process.wait(0.3)

    def _reap_orphans(self) -> None:
        """Reaps the engine's orphans, which we inherit as a container's PID 1. SageMaker allows no init process."""
        while os.getpid() == 1 and (child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            if child.si_pid == self.pid:
                return
            os.waitpid(child.si_pid, 0)

    def _relay_log(self, stream: IO[bytes]) -> None:
        with stream:
            for raw in stream:
                line = _COLOUR.sub(b"", raw).rstrip().rpartition(b"\r")[2]  # of a progress bar, only its last state
                for secret in self._secrets:
                    line = line.replace(secret, b"***")
                self.causes.note(start := line[:1000].decode(errors="replace"))
                if not self.log_filter.hides(start):
                    output.write_line(line)
