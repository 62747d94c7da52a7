"""The gateway holds when its surroundings stall or flood it."""

import asyncio
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest
from starlette.responses import Response

from benchmarks.apps import peak_bytes
from benchmarks.uploads import LIMIT_MB, flood
from omni_sm_serve import concurrency, logs
from omni_sm_serve.gateway.request.media import s3_objects
from omni_sm_serve.protocol import limits
from tests.support.fake_engine import FakeEngine, opened
from tests.support.fake_vllm import serving
from tests.support.media import png
from tests.support.servers import error_of, run_app, wait_until

IMAGES, SYNC, SPEECH_SOCKET = "/v1/images/generations", "/v1/videos/sync", "/v1/audio/speech/stream"
CHAT_SOCKET = "/v1/video/chat/stream"
STALLED, QUICK = {"input_reference": "s3://bucket/stalled"}, {"input_reference": "s3://bucket/quick"}


def begin_upload(client, declared, sent):
    """A connection that has sent only a part of its body."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=10)
    connection.sendall(b"POST %s HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % (SYNC.encode(), declared))
    connection.sendall(b" " * sent)
    return connection


def test_unfinished_uploads_fill_the_bound_and_only_small_requests_pass(start, engine):
    client, each = start(OMNI_SM_MAX_BODY_MB="1"), limits.MIB - 1
    uploads = [begin_upload(client, each + 1, each) for _ in range(limits.QUEUE_BODIES)]
    try:
        wait_until(lambda: client.metric("omni_sm_queue_bytes") == limits.QUEUE_BODIES * each)
        with begin_upload(client, limits.MIB, 0) as unread:
            assert unread.recv(100).startswith(b"HTTP/1.1 429")
        chunked = iter([b'{"note": "', b"a" * limits.SMALL_BODY_BYTES, b'"}'])
        assert "OMNI_SM_MAX_BODY_MB" in error_of(client.invoke(IMAGES, content=chunked), 429)
        assert client.invoke(IMAGES, {"prompt": "a fox"}).status_code == 200
        assert len(engine.seen) == 1
    finally:
        for upload in uploads:
            upload.close()
    wait_until(lambda: client.metric("omni_sm_queue_bytes") == 0)
    assert client.invoke(IMAGES, {"note": "a" * (limits.MIB - 99)}).status_code == 200


def test_flood_of_uploads_stays_within_three_times_the_bound_and_is_given_back(tmp_path):
    bound = limits.QUEUE_BODIES * LIMIT_MB * limits.MIB
    with serving(tmp_path, OMNI_SM_MAX_BODY_MB=str(LIMIT_MB)) as (process, client):
        memory = psutil.Process(process.pid).memory_info
        before = memory().rss
        assert asyncio.run(flood(client.url, declared=False)).keys() == {200, 429}
        assert bound < peak_bytes(process.pid) - before < 3 * bound
        wait_until(lambda: memory().rss - before < bound / 2, 20)  # up to a quarter stays, however many floods come


@pytest.fixture
def store(monkeypatch):
    """An S3 whose key `stalled` is answered only once `store.flowing` is set."""
    store = FakeEngine()
    store.flowing = threading.Event()

    async def stalled(request, seen):
        await opened(store.flowing)
        return Response(png() if seen.method == "GET" else b"")

    store.handlers["/bucket/stalled"] = stalled
    store.reply("/bucket/quick", Response(png()))
    with run_app(store) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", url)
        yield store
        store.flowing.set()


def test_stalled_objects_hold_up_no_other_request(start, store):
    client, stalls = start(OMNI_SM_S3_PREFIXES="s3://bucket", SM_VLLM_ENABLE_LORA="true"), limits.S3_TRANSFERS - 1
    with ThreadPoolExecutor(stalls) as pool:
        waiting = [pool.submit(client.invoke, SYNC, STALLED) for _ in range(stalls)]
        wait_until(lambda: len(store.seen) == stalls)
        assert client.invoke(SYNC, QUICK | {"lora": "ink"}).status_code == 200
        assert not any(reply.done() for reply in waiting)
        store.flowing.set()
    assert {reply.result().status_code for reply in waiting} == {200}


def test_stalled_transfer_ends_at_its_deadline(start, engine, store, monkeypatch):
    monkeypatch.setattr(limits, "S3_SECONDS", 0.3)
    client = start(OMNI_SM_S3_PREFIXES="s3://bucket")
    assert "read 's3://bucket/stalled' within 0.3 s" in error_of(client.invoke(SYNC, STALLED), 504)
    assert engine.seen == []
    assert "Could not write" in error_of(client.invoke(SYNC, {}, attributes="output=s3://bucket/stalled"), 504)


@pytest.mark.parametrize("path", [SPEECH_SOCKET, CHAT_SOCKET])
def test_caller_who_left_during_a_fetch_never_reaches_the_engine(start, engine, store, path):
    client = start(OMNI_SM_S3_PREFIXES="s3://bucket")
    body = json.dumps(STALLED).encode()
    with begin_upload(client, len(body), 0) as connection:
        connection.sendall(body)
        wait_until(lambda: store.seen)
    with client.socket(path) as websocket:
        websocket.send(json.dumps({"type": "session.config", "ref_audio": "s3://bucket/stalled"}))
        wait_until(lambda: len(store.seen) == 2)
        websocket.send('{"type": "input.text", "text": "Hello."}')
        websocket.send('{"type": "input.done"}')
    wait_until(lambda: client.metric("omni_sm_requests_total", status="499") == 1)
    wait_until(lambda: client.metric("omni_sm_open_sockets") == 0)
    store.flowing.set()
    assert client.invoke(SYNC, QUICK).status_code == 200
    assert [seen.path for seen in engine.seen if seen.method == "POST"] == [SYNC]
    assert all(frame == (1000, "") for frame in engine.frames)
    assert client.metric("omni_sm_queue_bytes") == 0


def test_messages_that_arrive_during_a_fetch_keep_their_order(start, store):
    with start(OMNI_SM_S3_PREFIXES="s3://bucket").socket(CHAT_SOCKET) as websocket:
        websocket.send(json.dumps({"type": "session.config", "ref_audio": "s3://bucket/stalled"}))
        for index in range(5):
            websocket.send(json.dumps({"type": index, "data": "a" * 400_000}))
        wait_until(lambda: store.seen)
        store.flowing.set()
        assert [json.loads(websocket.recv(10))["type"] for _ in range(6)] == ["session.config", *range(5)]


def test_write_is_not_tried_again_once_its_request_has_failed(start, store, monkeypatch):
    async def late_failure(request, seen):
        await opened(store.flowing)
        return Response("<Error><Code>InternalError</Code></Error>", 500)

    store.handlers["/bucket/late"] = late_failure
    monkeypatch.setattr(limits, "S3_SECONDS", 1.0)
    monkeypatch.setattr(s3_objects, "on_s3", concurrency._Threads(1, "one").run)
    client = start(OMNI_SM_S3_PREFIXES="s3://bucket")
    wait_until(lambda: client.invoke(SYNC, QUICK).status_code == 200)  # boto3 is loaded
    error_of(client.invoke(SYNC, {}, attributes="output=s3://bucket/late"), 504)
    store.flowing.set()
    wait_until(lambda: client.invoke(SYNC, QUICK).status_code == 200)  # so the one thread is done with the write
    assert [seen.method for seen in store.seen].count("PUT") == 1


def test_results_that_wait_for_a_stalled_bucket_count_against_the_bound(start, engine, store):
    engine.reply(SYNC, Response(bytes(limits.MIB), media_type="video/mp4"))
    client = start(OMNI_SM_S3_PREFIXES="s3://bucket", OMNI_SM_MAX_BODY_MB="1")
    storing = functools.partial(client.invoke, SYNC, {}, attributes="output=s3://bucket/stalled")
    with ThreadPoolExecutor(limits.QUEUE_BODIES) as pool:
        waiting = [pool.submit(storing) for _ in range(limits.QUEUE_BODIES)]
        wait_until(lambda: len(store.seen) == limits.QUEUE_BODIES)
        error_of(storing(), 429)
        store.flowing.set()
    assert {reply.result().status_code for reply in waiting} == {200}


def test_stalled_objects_do_not_hold_up_the_exit(tmp_path, store):
    with serving(tmp_path, OMNI_SM_S3_PREFIXES="s3://bucket") as (process, client), ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(client.invoke, SYNC, STALLED) for _ in range(8)]
        wait_until(lambda: len(store.seen) == 8)
        process.send_signal(signal.SIGTERM)
        assert process.wait(25) == 0
        assert all("draining" in error_of(reply.result(), 503) for reply in waiting)
        assert len(store.seen) == 8  # so no read has timed out and been tried again


LOUD_START = f"print(('x' * 999 + chr(10)) * {logs.BUFFER_BYTES // 1000}, flush=True)"


def fill_the_log(client):
    """Sends requests until their own lines push others out of the buffer. Unknown fields make the lines long."""
    names = {f"field_{index}_{'x' * 30}": 1 for index in range(10)}

    async def ask(session):
        async with session.post(f"{client.url}{SYNC}", json=names) as response:
            assert response.status == 200

    async def many():
        async with aiohttp.ClientSession() as session:
            before = client.metric("omni_sm_log_lines_dropped_total")
            while client.metric("omni_sm_log_lines_dropped_total") < before + 200:
                await asyncio.gather(*(ask(session) for _ in range(200)))

    asyncio.run(many())


def test_blocked_standard_output_stops_neither_requests_nor_the_exit(tmp_path):
    with serving(tmp_path, subprocess.PIPE, LOUD_START) as (process, client):
        fill_the_log(client)
        assert client.get("/ping").json() == {"phase": "ready"}
        process.send_signal(signal.SIGTERM)
        assert process.wait(25) == 0


def test_dropped_lines_are_the_oldest_and_are_counted(monkeypatch):
    written, stalled, flowing = [], threading.Event(), threading.Event()

    def write(data):
        stalled.set()
        flowing.wait(10)
        written.extend(data.splitlines())

    monkeypatch.setattr(logs, "_write_all", write)
    monkeypatch.setattr(logs, "BUFFER_BYTES", 3)
    output = logs._Output()
    output.write_line(b"0")
    assert stalled.wait(10)
    for digit in b"123456789":
        output.write_line(bytes([digit]))
    flowing.set()
    wait_until(lambda: b"9" in written)
    first, warning, *last = written
    assert (first, last, output.dropped) == (b"0", [b"7", b"8", b"9"], 6)
    assert json.loads(warning)["dropped_lines"] == 6


LOUD_EXIT = """
from omni_sm_serve import logs
for index in range(20_000):
    logs.output.write_line(b"%099d" % index)
logs.output.write_line(b"the cause")
"""


@pytest.mark.parametrize("blocking", [True, False])
def test_slow_reader_gets_whole_lines_and_the_last_one(blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    with subprocess.Popen([sys.executable, "-c", LOUD_EXIT], stdout=writer), open(reader, "rb", 0) as pipe:
        os.close(writer)
        text = b""
        while piece := pipe.read(16_000):
            text += piece
            time.sleep(0.03)
    *lines, last = text.splitlines()
    (warning,) = (json.loads(line) for line in lines if not (line.isdigit() and len(line) == 99))
    assert (last, len(lines) - 1 + warning["dropped_lines"]) == (b"the cause", 20_000)
