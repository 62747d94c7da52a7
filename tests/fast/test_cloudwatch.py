"""The metrics in CloudWatch's embedded format."""

import asyncio
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.responses import JSONResponse

from omni_sm_serve import logs
from omni_sm_serve.engine.process import free_port
from omni_sm_serve.gateway.jobs import engine_jobs
from omni_sm_serve.gateway.metrics import embedded
from omni_sm_serve.gateway.metrics.open_work import OpenWork
from omni_sm_serve.protocol.cloudwatch import (
    ENDPOINT_SETTING,
    ERRORS,
    FIRST_AUDIO,
    LATENCY,
    OPEN_JOBS,
    OPEN_WORK,
    QUEUE_WAIT,
)
from omni_sm_serve.serve.child import LaunchedServer
from tests.support.fake_vllm import serving
from tests.support.servers import closing_of, wait_until
from tests.support.speech import CHAPTER, SPEAKER, SPEECH, say, speak
from tests.support.stateful_engine import JOBS, VideoEngine

IMAGES = "/v1/images/generations"
NAMED = {ENDPOINT_SETTING: "my-endpoint"}


def checked(line):
    """Returns a line's metrics, once it has been checked against the format's specification."""
    values = json.loads(line)
    about = values.pop("_aws")
    (directive,) = about["CloudWatchMetrics"]
    assert isinstance(about["Timestamp"], int)
    assert about["Timestamp"] == pytest.approx(time.time() * 1000, rel=0.001)
    assert (directive["Namespace"], directive["Dimensions"]) == ("omni-sm-serve", [["EndpointName"]])
    assert values.pop("EndpointName") == "my-endpoint"
    units = {name: "Count" if name in (OPEN_WORK, OPEN_JOBS, ERRORS) else "Milliseconds" for name in values}
    assert {metric["Name"]: metric["Unit"] for metric in directive["Metrics"]} == units
    assert all(1 <= len(value) <= 100 for value in values.values() if isinstance(value, list))
    return values


class Printed(list):
    def write_line(self, line):
        if line.startswith(b'{"_aws"'):
            self.append(line)

    def settled(self):
        """Returns the metrics of all lines, once a whole period has passed from now."""
        seen = len(self)
        wait_until(lambda: len(self) >= seen + 2)
        return [checked(line) for line in list(self)]

    def errors(self):
        return sum(self.endings())

    def endings(self):
        return [ending for values in self.settled() for ending in values.get(ERRORS) or ()]

    def times(self, name):
        return [value for values in self.settled() for value in values.get(name, ())]

    def wait_for_work(self, count):
        wait_until(lambda: self.settled()[-1].get(OPEN_WORK) == count)


@pytest.fixture
def printed(monkeypatch):
    monkeypatch.setattr(embedded, "PERIOD_SECONDS", 0.03)
    monkeypatch.setattr(engine_jobs, "WATCH_SECONDS", 0.02)
    monkeypatch.setattr(logs.output, "write_line", (lines := Printed()).write_line)
    return lines


def test_mean_is_weighted_by_time():
    work = OpenWork(iter([0, 10, 15, 20, 30, 60, 60]).__next__)
    work.add(1)
    with work:
        pass
    assert [work.take_mean() for _ in range(3)] == [25 / 30, 1, 1]


def test_no_line_has_over_100_values_and_no_count_is_repeated(printed):
    async def run():
        metrics = embedded.EmbeddedMetrics("my-endpoint", lambda: True)
        for index in range(250):
            metrics.add_outcome(200, index / 1000)
        metrics.add_outcome(500, 9)
        metrics.add_time(QUEUE_WAIT, 0.5)
        upkeep = asyncio.create_task(metrics.run_upkeep())
        await asyncio.sleep(0)
        upkeep.cancel()

    asyncio.run(run())
    assert [checked(line) for line in printed] == [
        {ERRORS: [0] * 100, OPEN_WORK: 0, LATENCY: [*range(100)], QUEUE_WAIT: [500]},
        {ERRORS: [0] * 100, LATENCY: [*range(100, 200)]},
        {ERRORS: [0] * 50 + [1], LATENCY: [*range(200, 250)]},
    ]


def test_loading_instance_reports_no_load_and_an_idle_one_reports_zero(printed, start, engine):
    engine.health = 503
    client = start(ready=False, **NAMED)
    assert client.get("/ping").status_code == 503
    assert printed.settled()[-1] == {ERRORS: 0}
    engine.health = 200
    printed.wait_for_work(0)
    assert printed.errors() == 0


def test_waiting_and_running_requests_and_sockets_are_work_and_polls_are_not(printed, start, engine):
    client = start(OMNI_SM_MAX_CONCURRENCY="1", **NAMED)
    engine.gate.clear()
    with ThreadPoolExecutor(8) as pool, client.socket("/v1/realtime"):
        pool.submit(client.get, f"{JOBS}/any")
        pool.submit(client.invoke, f"{JOBS}/any")
        wait_until(lambda: sum(seen.method == "GET" for seen in engine.seen) == 2)
        pool.submit(client.invoke, IMAGES, {"prompt": "a"})
        records = {"content": '{"prompt": "b"}\n' * 2, "headers": {"Content-Type": "application/jsonlines"}}
        pool.submit(client.invoke, None, **records)
        wait_until(lambda: client.metric("omni_sm_queue_depth") == 2)
        assert printed.settled()[-1][OPEN_WORK] == 4
        engine.gate.set()
    printed.wait_for_work(0)
    assert (len(printed.times(LATENCY)), sorted(map(bool, printed.times(QUEUE_WAIT)))) == (3, [False, True, True])


def test_errors_are_those_that_are_not_the_callers(printed, start, engine):
    client = start(**NAMED)
    for status in (400, 429, 500, 503):
        engine.reply(IMAGES, JSONResponse({"detail": "no"}, status))
        assert client.invoke(IMAGES, {"prompt": "a"}).status_code == status
    engine.handlers["/v1/realtime"] = lambda websocket: websocket.close(1011)
    for path, code in (("/v1/realtime", 1011), ("/unlisted", 1008)):
        with client.socket(path) as websocket:
            assert closing_of(websocket)[1] == code
    wait_until(lambda: client.metric("omni_sm_sockets_closed_total") == 2)
    assert (sorted(printed.endings()), printed.times(LATENCY)) == ([0, 0, 0, 1, 1, 1], [])


@pytest.mark.parametrize("is_stored", [False, True])
def test_each_video_job_is_work_until_it_ends_though_nobody_polls(printed, instance, tmp_path, is_stored):
    client = instance(VideoEngine, str(tmp_path / "store") if is_stored else "", **NAMED)
    client.engine.holding = True
    jobs = [client.invoke(JOBS, {"prompt": prompt}).json()["id"] for prompt in ("a", "b", "c", "breaks")]
    assert printed.settled()[-1].items() >= {OPEN_WORK: 4, OPEN_JOBS: 4}.items()
    client.delete(f"{JOBS}/{jobs[2]}")
    printed.wait_for_work(3)
    client.engine.holding = False
    printed.wait_for_work(0)
    wait_until(printed.errors)
    for _ in range(3):
        assert client.get(f"{JOBS}/{jobs[3]}").json()["error"]["type"] == "InternalServerError"
    wait_until(lambda: len(printed.times(LATENCY)) == 2)
    assert (printed.errors(), OPEN_JOBS in printed.settled()[-1]) == (1, False)


def test_first_audio_is_measured_once_for_each_stream_and_utterance(printed, start, engine):
    engine.profile, engine.handlers[SPEECH] = SPEAKER, speak
    client = start(**NAMED)
    client.invoke(SPEECH, {"input": "Whole."})
    for text in ("Short.", CHAPTER):
        client.invoke(SPEECH, {"input": text, "stream_format": "sse"})
    with client.socket(f"{SPEECH}/stream") as websocket:
        say(websocket, {}, "One is here. Two is there. ", "Three.")
        say(websocket, "Again.")
        engine.reply(SPEECH, JSONResponse({"detail": "no"}, 500))
        say(websocket, "It fails. ", "So does this.")
    wait_until(lambda: client.metric("omni_sm_sockets_closed_total"))
    assert (len(printed.times(FIRST_AUDIO)), len(printed.times(LATENCY)), printed.errors()) == (4, 3, 1)


@pytest.mark.parametrize("name", ["my-endpoint", ""])
def test_serve_prints_the_last_values_at_shutdown_if_it_has_a_name(tmp_path, name):
    with serving(tmp_path, subprocess.PIPE, **{ENDPOINT_SETTING: name}) as (process, client):
        assert client.invoke(IMAGES, {"prompt": "a"}).status_code == 200
        process.terminate()
        lines = process.communicate(timeout=30)[0].splitlines()
    assert sum(len(checked(line).get(LATENCY, ())) for line in lines if b"_aws" in line) == bool(name)
    assert json.loads(lines[-1])["message"] == "Stopped."


def test_uvicorn_prints_the_last_values_at_shutdown(engine, tmp_path):
    port, settings = free_port(), {"OMNI_SM_UPSTREAM": engine.url, "OMNI_SM_WARMUP": "off", **NAMED}
    command = [sys.executable, "-m", "uvicorn", "omni_sm_serve.app:app", "--port", str(port)]
    with LaunchedServer(settings, tmp_path / "log", port=port, command=command) as server:
        server.wait_until_ready(60)
        assert httpx.post(server.url + IMAGES, json={"prompt": "a"}, trust_env=False).status_code == 200
    lines = [checked(line) for line in server.log.read_text().splitlines() if "_aws" in line]
    assert sum(len(values.get(LATENCY, ())) for values in lines) == 1
