"""How `serve` ends."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.media import frames_of
from tests.support.processes import Family
from tests.support.servers import Client, closing_of, error_of, wait_until
from tests.support.tiers import on

SYNC = "/v1/videos/sync"
SHORT = {"prompt": "x", "size": "256x256", "num_frames": 17, "num_inference_steps": 8}
ENDLESS = {"prompt": "x", "size": "640x640", "num_frames": 81, "num_inference_steps": 200}


def in_engine(client, count):
    wait_until(lambda: client.metric("omni_sm_admitted_requests") == count, 60)


@pytest.mark.tier("ci")
@pytest.mark.model("video")
@pytest.mark.ends_engine
def test_sigterm_finishes_what_it_can_and_answers_the_rest(served):
    client = served("video")
    server = client.server

    def videos_begun():
        return server.log.read_text().count("Video generation handler")

    with ThreadPoolExecutor() as pool:
        in_engine(client, 0)
        family, before = Family(server.process), videos_begun()
        finishing = pool.submit(client.invoke, SYNC, SHORT)
        wait_until(lambda: videos_begun() > before, 60)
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
        family = Family(server.process)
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


def test_engine_that_cannot_start_ends_the_log_with_the_cause(launch):
    with launch("image", SM_VLLM_NO_SUCH_FLAG="1") as server:
        assert server.process.wait(200) == 1
    last = json.loads(server.log.read_text().splitlines()[-1])
    assert (last["level"], "unrecognized arguments: --no-such-flag" in last["message"]) == ("CRITICAL", True)


@pytest.mark.parametrize("model", [on("image", marks=pytest.mark.newest), on("tts-base", marks=pytest.mark.newest)])
def test_engine_listens_only_on_loopback(served, model):
    processes = psutil.Process(served(model).server.process.pid).children(recursive=True)
    listening = [it.laddr.ip for process in processes for it in process.net_connections() if it.status == "LISTEN"]
    assert len(listening) > 1
    assert set(listening) <= {"127.0.0.1", "::1"}


def test_job_that_renders_for_too_long_fails_and_frees_the_engine(launch):
    with launch("video", OMNI_SM_JOB_TIMEOUT="2") as server, Client(server.url) as client:
        server.wait_until_ready(550)
        body = {"prompt": "a fox", "size": "512x512", "num_frames": 17, "num_inference_steps": 200}
        job = client.invoke("/v1/videos", body).json()["id"]
        wait_until(lambda: "OMNI_SM_JOB_TIMEOUT" in client.get(f"/v1/videos/{job}").text, 60)
        wait_until(lambda: "A render was stopped" in server.log.read_text(), 60)
