import json
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from starlette.responses import JSONResponse, Response

from tests.support.fake_engine import AUTOREGRESSIVE, DIFFUSION
from tests.support.servers import error_of, wait_until

IMAGES, SYNC = "/v1/images/generations", "/v1/videos/sync"


@pytest.fixture
def pool(engine):
    with ThreadPoolExecutor(16) as pool:
        yield pool
        engine.gate.set()


def held(client):
    return client.metric("omni_sm_admitted_requests"), client.metric("omni_sm_queue_depth")


def raw_request(client, path, body):
    caller = socket.create_connection((client.base_url.host, client.base_url.port))
    data = json.dumps(body).encode()
    caller.sendall(b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), len(data), data))
    return caller


def test_requests_reach_the_engine_grouped_by_adapter(start, engine, pool):
    engine.profile = replace(DIFFUSION, batch_size=4)
    client = start(SM_VLLM_ENABLE_LORA="true")
    engine.gate.clear()
    replies = []
    for count, name in enumerate(["ink", "oil"] * 3, 1):
        replies.append(pool.submit(client.invoke, IMAGES, {"prompt": str(count), "seed": count, "lora": name}))
        wait_until(lambda count=count: sum(held(client)) == count)
    wait_until(lambda: len(engine.seen) == 4)
    engine.gate.set()
    assert [reply.result().status_code for reply in replies] == [200] * 6
    assert [seen.lora["name"] for seen in engine.seen] == ["ink", "oil", "oil", "oil", "ink", "ink"]
    assert (held(client), client.metric("omni_sm_adapter_switches_total")) == ((0, 0), 3)


def test_autoregressive_requests_are_not_held_by_default(start, engine, pool):
    engine.profile = AUTOREGRESSIVE
    client = start(OMNI_SM_MAX_QUEUE="0")
    engine.gate.clear()
    replies = [pool.submit(client.invoke, route, {}) for route in ["/v1/audio/speech", "/v1/chat/completions"] * 3]
    wait_until(lambda: len(engine.seen) == 6)
    engine.gate.set()
    assert {reply.result().status_code for reply in replies} == {200}


def test_full_queue_answers_429_and_a_caller_who_left_never_reaches_the_engine(start, engine):
    client = start(OMNI_SM_MAX_CONCURRENCY="1", OMNI_SM_MAX_QUEUE="1")
    engine.gate.clear()
    with raw_request(client, IMAGES, {"prompt": "running"}):
        wait_until(lambda: engine.seen)
        with raw_request(client, IMAGES, {"prompt": "left"}):
            wait_until(lambda: held(client) == (1, 1))
            assert "OMNI_SM_MAX_QUEUE" in error_of(client.invoke(IMAGES, {}), 429)
        wait_until(lambda: held(client) == (1, 0))
    wait_until(lambda: held(client) == (0, 0))
    assert [seen.fields["prompt"] for seen in engine.seen] == ["running"]


def test_video_keeps_its_slot_until_the_engine_is_done_even_if_the_caller_leaves(start, engine):
    client = start(OMNI_SM_MAX_CONCURRENCY="1")
    engine.gate.clear()
    with raw_request(client, SYNC, {"prompt": "first try"}):
        wait_until(lambda: engine.seen)
    wait_until(lambda: client.metric("omni_sm_requests_total", status="499"))
    assert held(client) == (1, 0)
    engine.gate.set()
    wait_until(lambda: held(client) == (0, 0))


def test_deadline_gives_504_and_the_waiting_request_never_runs(start, engine):
    client = start(OMNI_SM_MAX_CONCURRENCY="1", OMNI_SM_REQUEST_TIMEOUT="0.3")
    engine.gate.clear()
    for prompt in ("running", "waiting"):
        assert "asynchronous inference" in error_of(client.invoke(SYNC, {"prompt": prompt}), 504)
    engine.gate.set()
    wait_until(lambda: held(client) == (0, 0))
    assert [seen.fields["prompt"] for seen in engine.seen] == ["running"]


@pytest.mark.parametrize("route", [IMAGES, SYNC])
def test_caller_who_stops_reading_holds_no_slot(start, engine, route):
    client = start(OMNI_SM_MAX_CONCURRENCY="1")
    engine.reply(route, Response(bytes(40_000_000)))
    with raw_request(client, route, {"prompt": "x"}) as caller:
        assert caller.recv(12) == b"HTTP/1.1 200"
        assert held(client) == (0, 0)


def test_slot_comes_back_after_an_engine_error(start, engine):
    client = start(OMNI_SM_MAX_CONCURRENCY="1")
    for route in (IMAGES, SYNC) * 2:
        engine.reply(route, JSONResponse({"detail": "no"}, 500))
        error_of(client.invoke(route, {"prompt": "x"}), 500)
    assert held(client) == (0, 0)


def test_open_video_jobs_are_capped(start, engine):
    client = start(OMNI_SM_MAX_QUEUE="2")

    def create(job):
        for path in ("/v1/videos", f"/v1/videos/{job}"):
            engine.reply(path, JSONResponse({"id": job, "status": "queued"}))
        return client.invoke("/v1/videos", {"prompt": "x"})

    assert [create(job).json()["id"] for job in "ab"] == ["a", "b"]
    error_of(create("c"), 429)
    engine.reply("/v1/videos/a", JSONResponse({"id": "a", "status": "completed"}))
    assert create("c").status_code == 200
    error_of(create("d"), 429)
    client.delete("/v1/videos/c")
    assert create("d").status_code == 200
