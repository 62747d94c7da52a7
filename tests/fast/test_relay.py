import asyncio
import gc
import json
import socket
import threading

import httpx
import pytest
import uvloop
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse

from omni_sm_serve.engine.relay import Relay
from tests.support.fake_engine import opened
from tests.support.servers import ATTRIBUTES, Client, error_of, run_app, wait_until

CHAT, SPEECH = "/v1/chat/completions", "/v1/audio/speech"


def stream(client, route):
    return client.stream("POST", "/invocations", headers={ATTRIBUTES: f"route={route}"}, json={"stream": True})


@pytest.mark.parametrize(("route", "kind"), [(CHAT, "text/event-stream"), (SPEECH, "audio/pcm")])
def test_streams_arrive_piece_by_piece(client, engine, route, kind):
    """The engine sends a piece only when the caller has the one before."""
    received = [threading.Event() for _ in range(3)]

    async def pieces():
        for index, event in enumerate(received):
            yield b"data: %d\n\n" % index
            await opened(event)

    engine.reply(route, StreamingResponse(pieces(), media_type=kind))
    with stream(client, route) as response:
        assert response.headers["content-type"].startswith(kind)
        for index, piece in enumerate(response.iter_raw()):
            assert piece == b"data: %d\n\n" % index
            received[index].set()
    assert index == 2


def test_broken_stream_does_not_end_as_if_complete(client, engine):
    async def pieces():
        yield b"first"
        raise RuntimeError("the stage died")

    engine.reply(SPEECH, StreamingResponse(pieces()))
    with stream(client, SPEECH) as response, pytest.raises(httpx.RemoteProtocolError):
        response.read()
    assert client.metric("omni_sm_requests_total", route=SPEECH, status="502") == 1


def test_slow_reader_holds_the_engine_back(client, engine):
    sent = []

    async def pieces():
        for _ in range(400):
            sent.append(None)
            yield bytes(2**20)

    engine.reply(SPEECH, StreamingResponse(pieces()))
    with stream(client, SPEECH) as response:
        for count, _ in enumerate(response.iter_raw(2**20), 1):
            if count % 20 == 0:
                client.get("/version")  # time enough for an unchecked engine to run far ahead
            assert len(sent) - count < 60
            if count == 100:
                break


def test_upload_streams_to_the_engine_before_it_ends():
    first_arrived = threading.Event()

    async def engine(scope, receive, send):
        body = (await receive())["body"]
        first_arrived.set()
        while (message := await receive()).get("more_body"):
            body += message["body"]
        await Response(body + message["body"])(scope, receive, send)

    def upload():
        yield b"one "
        assert first_arrived.wait(10)
        yield b"two"

    with run_app(engine, lifespan="off") as upstream, run_app(Relay(upstream)) as url, Client(url) as client:
        assert client.post("/any", content=upload()).content == b"one two"


def test_disconnect_is_passed_on_when_it_happens_and_no_sooner(client, engine):
    events = []

    async def handler(request, seen):
        events.append((await request.receive())["type"])
        return Response()

    engine.handlers[CHAT] = handler
    with socket.create_connection((client.base_url.host, client.base_url.port)) as caller:
        caller.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}")
        wait_until(lambda: engine.seen)
        client.get("/version")
        assert events == []
    assert wait_until(lambda: events) == ["http.disconnect"]
    wait_until(lambda: client.metric("omni_sm_requests_total", route=CHAT, status="499"))


class RawEngine:
    """Answers each request with `reply(connection's request count)`; None drops the connection."""

    def __init__(self, reply):
        self.reply, self.requests = reply, []

    async def __call__(self, reader, writer):
        count = 0
        try:
            while True:
                await reader.readuntil(b"\r\n\r\n{}")
                self.requests.append(count := count + 1)
                if (status := self.reply(count)) is None:
                    break
                writer.write(b"HTTP/1.1 %d X\r\nContent-Length: 2\r\n\r\n{}" % status)
        except asyncio.IncompleteReadError:
            pass
        writer.close()


def through_relay(engine, pauses, keep_alive=5):
    async def run():
        async with await asyncio.start_server(engine, "127.0.0.1", 0) as server:
            relay = Relay(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", keep_alive)
            async with httpx.AsyncClient(transport=httpx.ASGITransport(relay), base_url="http://x") as client:
                outcomes = []
                for pause in pauses:
                    await asyncio.sleep(pause)
                    try:
                        outcomes.append(
                            (await client.post("/", content=b"{}", headers={"content-length": "2"})).status_code
                        )
                    except Exception as error:
                        outcomes.append(type(error).__name__)
            await relay._session.close()
            return outcomes

    return asyncio.run(run())


def test_connection_is_not_used_again_after_an_error():
    engine = RawEngine(lambda count: 500 if count == 1 else None)
    assert through_relay(engine, [0, 0, 0]) == [500, 500, 500]


def test_idle_connection_is_given_up_before_the_engine_closes_it():
    engine = RawEngine(lambda count: 200 if count == 1 else None)
    assert through_relay(engine, [0, 0.1], keep_alive=0.1) == [200, 200]


def test_generation_is_never_sent_twice():
    engine = RawEngine(lambda count: 200 if count == 1 else None)
    assert through_relay(engine, [0, 0]) == [200, "BadGatewayError"]
    assert engine.requests == [1, 2]


def test_whole_reply_keeps_its_length_and_small_headers(client, engine):
    headers = {"X-Request-Id": "r1", "X-Stage-Durations": "9" * 9000}
    engine.reply("/v1/videos/sync", Response(bytes(3_000_000), media_type="video/mp4", headers=headers))
    response = client.invoke("/v1/videos/sync", {"prompt": "x"})
    assert (response.headers["content-length"], response.headers["x-request-id"]) == ("3000000", "r1")
    assert sum(len(name) + len(value) + 4 for name, value in response.headers.raw) < 4096


def test_engine_errors_get_the_one_shape(client, engine):
    validation = [{"loc": ["body", "n"], "msg": "not a number", "input": "secret"}]
    cases = [
        (JSONResponse({"detail": "Video not found"}, 404), "Video not found"),
        (JSONResponse({"detail": validation}, 422), "body.n: not a number"),
        (JSONResponse({"error": "Unauthorized"}, 401), "Unauthorized"),
        (JSONResponse({"id": "job", "error": {"code": 500, "message": "Out of memory"}}, 500), "Out of memory"),
        (PlainTextResponse("Internal Server Error", 500), "Internal Server Error"),
        (Response(status_code=503), "The engine answered 503"),
        (JSONResponse({"error": {"message": 'bad "n": ' + "echo " * 2_000_000}}, 400), 'bad "n": echo'),
        (JSONResponse({"error": {"message": "\x01海" * 3000}}, 400), "\x01海"),
        (Response(json.dumps({"detail": "\ud800"}), 400), "?"),
    ]
    for response, start in cases:
        engine.reply(SPEECH, response)
        assert error_of(client.invoke(SPEECH, {}), response.status_code).startswith(start)


def test_request_that_is_cancelled_while_it_connects_leaves_no_socket_to_the_collector(recwarn):
    """The collector would close a descriptor that has since been given to someone else."""

    async def cancel_at_each_step(url):
        relay, inbox = Relay(url), asyncio.Queue()
        scope = {"type": "http", "method": "GET", "path": "/", "raw_path": b"/", "query_string": b"", "headers": []}
        for steps in list(range(12)) * 20:
            inbox.put_nowait({"type": "http.request"})
            request = asyncio.create_task(relay(scope, inbox.get, None))
            for _ in range(1 + steps):
                await asyncio.sleep(0)
            assert request.cancel()
            await asyncio.wait([request])
        for event in ("startup", "shutdown"):
            inbox.put_nowait({"type": f"lifespan.{event}"})
        await relay({"type": "lifespan"}, inbox.get, asyncio.Queue().put)

    with socket.create_server(("127.0.0.1", 0), backlog=512) as silent:
        uvloop.run(cancel_at_each_step(f"http://127.0.0.1:{silent.getsockname()[1]}"))
    gc.collect()
    assert not [str(warning.message) for warning in recwarn]
