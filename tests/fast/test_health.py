import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.responses import Response, StreamingResponse

from omni_sm_serve.engine.process import free_port
from omni_sm_serve.gateway.upstream import health
from tests.support.fake_engine import FakeEngine, opened
from tests.support.servers import closing_of, error_of, run_app, wait_until

IMAGES, SYNC = "/v1/images/generations", "/v1/videos/sync"


@pytest.fixture(autouse=True)
def quick_clock(monkeypatch):
    monkeypatch.setattr(health, "PROBE_SECONDS", 0.01)
    monkeypatch.setattr(health, "PROBE_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(health, "BAD_SECONDS", 0.3)


def freeze_health(engine):
    """Returns a list that grows with each unanswered probe."""
    probes = []

    async def never(request, seen):
        probes.append(await request.receive())
        return Response()

    engine.handlers["/health"] = never
    return probes


def test_sidecar_follows_its_engine_down_and_up(start):
    port = free_port()
    client = start(ready=False, upstream=f"http://127.0.0.1:{port}")
    assert "loading" in error_of(client.get("/ping"), 503)
    assert client.get("/ping").json()["phase"] == "loading"
    assert "loading" in error_of(client.invoke(IMAGES, {}), 503)
    with client.socket("/v1/realtime") as websocket:
        assert closing_of(websocket)[1] == 1013
    for restarts in (0, 1):
        with run_app(FakeEngine(), port):
            wait_until(lambda: client.get("/ping").status_code == 200)
            assert client.invoke(IMAGES, {}).status_code == 200
            assert client.metric("omni_sm_engine_restarts_total") == restarts
        error_of(client.invoke(IMAGES, {}), 502)
        wait_until(lambda: "This has lasted" in client.get("/ping").text)
        assert client.metric("omni_sm_requests_total", status="502") == restarts + 1


@pytest.mark.parametrize("fault", ["dead stage", "frozen"])
def test_lost_engine_fails_what_is_in_flight(start, engine, fault):
    client, causes = start(busy=lambda: False, OMNI_SM_MAX_CONCURRENCY="1"), []
    client.gateway.on_failure(causes.append)
    engine.gate.clear()
    with ThreadPoolExecutor() as pool, client.socket("/v1/realtime") as websocket:
        replies = [pool.submit(client.invoke, SYNC, {"prompt": "x"}) for _ in range(2)]
        wait_until(lambda: client.metric("omni_sm_queue_depth") == 1)
        if fault == "frozen":
            freeze_health(engine)
        else:
            engine.health = 503
        assert all("health check" in error_of(reply.result(), 502) for reply in replies)
        assert closing_of(websocket)[1] == 1011
    error_of(client.get("/ping"), 503)
    assert len(causes) == 1
    assert client.metric("omni_sm_admitted_requests") == 0


def test_busy_engine_that_does_not_answer_is_not_taken_for_hung(start, engine):
    client = start(busy=lambda: True)
    probes = freeze_health(engine)
    wait_until(lambda: len(probes) >= 4)  # well past BAD_SECONDS
    assert client.get("/ping").status_code == 200


def test_drain_finishes_what_runs_and_answers_the_rest(start, engine):
    client = start(OMNI_SM_MAX_CONCURRENCY="1")
    engine.gate.clear()
    with ThreadPoolExecutor() as pool, client.socket("/v1/realtime") as idle:
        running = pool.submit(client.invoke, SYNC, {"prompt": "running"})
        wait_until(lambda: len(engine.seen) == 2)
        waiting = pool.submit(client.invoke, SYNC, {"prompt": "waiting"})
        wait_until(lambda: client.metric("omni_sm_queue_depth") == 1)
        drained = asyncio.run_coroutine_threadsafe(client.gateway.drain(60), client.url.loop)
        assert "draining" in error_of(waiting.result(), 503)
        assert closing_of(idle)[1] == 1001
        assert "draining" in error_of(client.get("/ping"), 503)
        assert "draining" in error_of(client.invoke(IMAGES, {}), 503)
        assert not drained.done()
        engine.gate.set()
        assert running.result().status_code == 200
        drained.result(10)


def test_drain_gives_up_on_what_runs_too_long(client, engine):
    with ThreadPoolExecutor() as pool, client.socket("/v1/realtime") as working:
        working.send("go")
        working.recv(10)
        engine.gate.clear()
        running = pool.submit(client.invoke, SYNC, {"prompt": "x"})
        wait_until(lambda: len(engine.seen) == 2)
        asyncio.run_coroutine_threadsafe(client.gateway.drain(0.05), client.url.loop).result(10)
        error_of(running.result(), 503)
        assert closing_of(working)[1] == 1001


def test_deadline_spares_a_stream_that_has_begun(start, engine):
    client, late = start(OMNI_SM_REQUEST_TIMEOUT="0.3"), threading.Event()

    async def pieces():
        yield b"early "
        await opened(late)
        yield b"late"

    engine.reply("/v1/audio/speech", StreamingResponse(pieces()))
    with client.stream("POST", "/v1/audio/speech", json={}) as response:
        engine.gate.clear()
        error_of(client.invoke(IMAGES, {}), 504)
        late.set()
        assert response.read() == b"early late"
