"""How `serve` ends. Each test needs an engine of its own."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.media import frames_of
from tests.support.servers import Client, closing_of, error_of, wait_until

SYNC = "/v1/videos/sync"
SHORT = {"prompt": "x", "size": "256x256", "num_frames": 17, "num_inference_steps": 8}
ENDLESS = {"prompt": "x", "size": "640x640", "num_frames": 81, "num_inference_steps": 200}


class Family:
    """Everything that a running `serve` has started or made."""

    def __init__(self, server):
        root = psutil.Process(server.process.pid)
        keeper = wait_until(lambda: [p for p in root.children(recursive=True) if "keeper" in p.cmdline()], 60)[0]
        (self.engine,) = (process for process in keeper.parent().children() if process != keeper)
        self.processes = root.children(recursive=True)
        self.scratch = Path(keeper.cmdline()[-1])
        assert self.scratch.is_dir()

    def check_gone(self):
        def alive(process):
            try:
                return process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        wait_until(lambda: not any(map(alive, self.processes)) and not self.scratch.exists())


def ping(client):
    try:
        return client.get("/ping")
    except httpx.TransportError:
        return None


def in_engine(client, count):
    wait_until(lambda: client.metric("omni_sm_admitted_requests") == count, 60)


def test_sigterm_finishes_what_it_can_and_answers_the_rest(launch):
    with launch("video", OMNI_SM_WARMUP="off") as server, Client(server.url) as client, ThreadPoolExecutor() as pool:
        server.wait_until_ready(400)
        family = Family(server)
        finishing = pool.submit(client.invoke, SYNC, SHORT)
        wait_until(lambda: "Video generation handler" in server.log.read_text(), 60)
        endless = pool.submit(client.invoke, SYNC, ENDLESS)
        in_engine(client, 2)
        waiting = pool.submit(client.invoke, SYNC, SHORT)
        wait_until(lambda: client.metric("omni_sm_queue_depth") == 1)
        with client.socket("/v1/realtime/video") as websocket:
            server.process.terminate()
            assert closing_of(websocket)[1] == 1001
        assert "draining" in error_of(waiting.result(), 503)
        assert "draining" in error_of(client.get("/ping"), 503)
        assert len(frames_of(finishing.result().content)) == 17
        assert "draining" in error_of(endless.result(), 503)
        assert server.process.wait(30) == 0
        family.check_gone()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "does not answer")],
    ids=["killed", "frozen"],
)
def test_lost_engine_gives_502_and_a_failed_exit(launch, fault, cause):
    with launch("video", OMNI_SM_WARMUP="off") as server, Client(server.url) as client, ThreadPoolExecutor() as pool:
        server.wait_until_ready(400)
        family = Family(server)
        replies = [pool.submit(client.invoke, SYNC, ENDLESS) for _ in range(3)]
        wait_until(lambda: client.metric("omni_sm_queue_depth") == 1)
        family.engine.send_signal(fault)
        if fault == signal.SIGSTOP:
            wait_until(lambda: client.get("/ping").status_code == 503, 30)
        for reply in replies:
            error_of(reply.result(), 502)
        assert server.process.wait(30) == 1
        assert cause in server.last_message()
        family.check_gone()


def as_pid_1():
    unshare = ["unshare", "--pid", "--fork", *(["--map-root-user"] if os.getuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no PID namespace")
    return {"command": [*unshare, sys.executable, "-m", "omni_sm_serve", "serve"]}


@pytest.mark.parametrize(
    ("number", "pid_1"), [(signal.SIGTERM, False), (signal.SIGTERM, True), (signal.SIGKILL, False)]
)
def test_signal_while_loading_leaves_nothing_behind(launch, number, pid_1):
    with (
        launch("video", as_pid_1() if pid_1 else None, SM_VLLM_API_KEY="hunter2") as server,
        Client(server.url) as client,
    ):
        assert "loading" in error_of(wait_until(lambda: ping(client), 60), 503)
        assert client.get("/metrics").status_code == 200
        family = Family(server)
        assert not any("hunter2" in " ".join(process.cmdline()) for process in family.processes)
        serve = psutil.Process(server.process.pid)
        (serve.children()[0] if pid_1 else serve).send_signal(number)
        assert server.process.wait(30) == (0 if number == signal.SIGTERM else -9)
        family.check_gone()


def test_engine_that_cannot_start_ends_the_log_with_the_cause(launch):
    with launch("image", SM_VLLM_NO_SUCH_FLAG="1") as server:
        assert server.process.wait(200) == 1
    last = json.loads(server.log.read_text().splitlines()[-1])
    assert (last["level"], "unrecognized arguments: --no-such-flag" in last["message"]) == ("CRITICAL", True)
