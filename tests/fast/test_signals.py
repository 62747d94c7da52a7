"""`serve` gets a signal while its engine loads. tests/real/test_lifecycle.py has the signals that come later."""

import os
import signal
import subprocess

import httpx
import psutil
import pytest

from tests.support.fake_vllm import launched
from tests.support.processes import Family
from tests.support.servers import error_of, wait_until

# It has a worker of its own, as the real engine has, and never finishes loading.
LOADING = """
import os, subprocess
worker = subprocess.Popen(["sleep", "600"])
open(os.environ["STARTED"], "w").close()
worker.wait()
"""


def ping(client):
    try:
        return client.get("/ping")
    except httpx.TransportError:
        return None


def as_pid_1():
    unshare = ["unshare", "--pid", "--fork", "--kill-child", *(["--map-root-user"] if os.getuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no PID namespace")
    return unshare


@pytest.mark.parametrize(
    ("number", "pid_1"), [(signal.SIGTERM, False), (signal.SIGTERM, True), (signal.SIGKILL, False)]
)
def test_signal_while_loading_leaves_nothing_behind(tmp_path, number, pid_1):
    started = tmp_path / "started"
    variables = {"SM_VLLM_API_KEY": "hunter2", "STARTED": str(started)}
    with launched(tmp_path, prelude=LOADING, wrapper=as_pid_1() if pid_1 else (), **variables) as (process, client):
        assert "loading" in error_of(wait_until(lambda: ping(client), 60), 503)
        assert client.get("/metrics").status_code == 200
        wait_until(started.exists, 60)
        family = Family(process)
        assert not any("hunter2" in " ".join(member.cmdline()) for member in family.processes)
        serve = psutil.Process(process.pid)
        (serve.children()[0] if pid_1 else serve).send_signal(number)
        assert process.wait(30) == (0 if number == signal.SIGTERM else -9)
        family.check_gone()
