"""The proxy, with OpenAI's SDK as the caller and the fake engine at the far end."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time

import httpx
import openai
import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_sm_serve import aws
from omni_sm_serve.aws import features
from omni_sm_serve.proxy.app import Proxy, Upstream
from omni_sm_serve.proxy.server import serving
from omni_sm_serve.serve.child import free_port
from tests.support.adapters import write_adapter
from tests.support.fake_engine import opened
from tests.support.media import png
from tests.support.sagemaker import local_sagemaker, skip_without
from tests.support.servers import ATTRIBUTES, Client, closing_of, error_of, wait_until
from tests.support.stateful_engine import SPEECH, VOICES, VideoEngine, refusal

CHAT, SOCKET = "/v1/chat/completions", "/v1/realtime/robot/openpi"
HELLO = {"model": "base", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def proxy():
    """`proxy(target)` gives a client of a proxy. `client.sdk` is OpenAI's, with its usual retries."""
    with contextlib.ExitStack() as stack:

        def proxy(target, is_async=False, key=None, **options):
            app = Proxy(aws.Client(target, **options), Upstream(str(target), is_async), key)
            url = stack.enter_context(serving(app, 0))
            client = stack.enter_context(Client(url))
            client.sdk = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="not for the container"))
            return client

        yield proxy


@pytest.fixture
def socket_target(target):
    if "://" not in target:
        skip_without(features.BIDIRECTIONAL)
    return target


def handshake(front, headers):
    """Returns the answer to a socket's handshake with these headers, of which Host replaces the usual one."""
    headers = dict(headers)
    url = f"ws://{headers.pop('Host', front.base_url.netloc.decode())}{SOCKET}"
    with socket.create_connection(("127.0.0.1", front.base_url.port)) as connection:
        try:
            with connect(url, sock=connection, additional_headers=headers) as opened:
                return opened.response
        except InvalidStatus as error:
            return error.response


def event(text):
    return f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n"


@pytest.mark.parametrize("is_async", [False, True])
def test_json_forms_and_errors_pass_both_ways(engine, client, target, proxy, is_async):
    if is_async and "://" not in target:
        skip_without(features.INLINE_ASYNC)
    front = proxy(target, is_async)
    assert [card.id for card in front.sdk.models.list()] == ["base"]
    front.sdk.images.edit(image=("a.png", png(4, 4)), prompt="grün")
    assert (engine.last.fields["prompt"], engine.last.fields["image"].data) == ("grün", png(4, 4))
    assert "authorization" not in engine.last.headers
    engine.reply(SPEECH, JSONResponse({"error": {"message": "No such voice.", "param": "voice", "type": "Own"}}, 422))
    through, direct = (caller.post(SPEECH, json={"input": "Hi"}) for caller in (front, client))
    assert (through.status_code, through.json()) == (422, direct.json())


def test_one_model_or_adapter_is_retrieved_by_any_id_of_the_list(engine, start, proxy, tmp_path):
    engine.models = [{"id": name, "object": "model", "parent": None} for name in ("/opt/ml/model", "Org/Näme 1.5")]
    for key in ("common", "tenants/acme/own", "tenants/other/secret"):
        write_adapter(tmp_path / "library" / key)
    container = start(SM_VLLM_ENABLE_LORA="true", OMNI_SM_ADAPTERS=str(tmp_path / "library"))
    sdk = proxy(container.url, tenant="acme").sdk
    cards = sdk.models.list().data
    assert [card.id for card in cards] == ["/opt/ml/model", "Org/Näme 1.5", "ink", "oil", "common", "own"]
    assert [sdk.models.retrieve(card.id) for card in cards] == cards
    assert container.get("/v1/models/Org/Näme 1.5").json() == engine.models[1]
    for unknown in ("secret", "tenants/other/secret", "Org"):
        with pytest.raises(openai.NotFoundError, match="GET /v1/models lists"):
            sdk.models.retrieve(unknown)


def test_speech_is_mp3_unless_asked_otherwise_or_streamed(engine, client, proxy):
    front = proxy(client.url)
    for more, expected in (({}, "mp3"), ({"response_format": "wav"}, "wav"), ({"stream_format": "audio"}, None)):
        front.post(SPEECH, json={"input": "Hé", **more})
        assert (engine.last.fields["input"], engine.last.fields.get("response_format")) == ("Hé", expected)


def test_openais_request_for_samples_is_streamed(engine, client, proxy):
    for is_async, more, expected in ((False, {}, "audio"), (False, {"stream": False}, None), (True, {}, None)):
        body = {"input": "Hi", "voice": "ana", "response_format": "pcm", **more}
        proxy(client.url, is_async).post(f"{SPEECH}?a=b", json=body)
        assert engine.last.fields.get("stream_format") == expected


def test_suffix_of_an_output_chooses_the_format(engine, start, bucket, proxy):
    engine.reply(SPEECH, Response(b"fLaC", media_type="audio/flac"))
    front = proxy(start(OMNI_SM_S3_PREFIXES="s3://media/out").url)
    reply = front.post(SPEECH, json={"input": "Hi"}, headers={ATTRIBUTES: "output=s3://media/out/a.flac"})
    assert (reply.status_code, engine.last.fields["response_format"]) == (200, "flac")


def test_address_stays_an_address_and_attributes_pass(engine, target, proxy):
    front = proxy(target)
    front.delete(f"{VOICES}/a b,strict=maybe;é?x=1,method=GET")
    assert (engine.last.method, engine.last.path) == ("DELETE", f"{VOICES}/a b,strict=maybe;é")
    assert "strict=" in error_of(front.get(VOICES, headers={ATTRIBUTES: "strict=maybe"}), 400)
    assert "twice" in error_of(front.get(VOICES, headers={ATTRIBUTES: "route=/health"}), 400)
    assert "1024" in error_of(front.get(f"{VOICES}/{'a' * 2000}"), 400)
    error_of(front.put(VOICES), 405)
    error_of(front.post("/v1/omni/sleep"), 403)


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_video_job_through_an_endpoint_with_a_small_reply_limit(instance, s3, proxy):
    server = instance(VideoEngine, "")
    with local_sagemaker(server.url, payload_bytes=2000):
        sdk = proxy("any").sdk
        job = sdk.videos.create_and_poll(prompt="waves", poll_interval_ms=1)
        server.engine.jobs[job.id] = "long" * 1000
        assert sdk.videos.download_content(job.id).content == b"long" * 1000
        assert sdk.videos.delete(job.id).deleted


def test_stream_arrives_as_it_comes_and_a_break_is_an_error(engine, target, proxy):
    async def events():
        engine.gate.clear()
        yield event("first")
        await opened(engine.gate)
        yield event("second")[:20]
        raise ConnectionError

    engine.reply(CHAT, StreamingResponse(events(), media_type="text/event-stream"))
    with proxy(target).sdk.chat.completions.create(**HELLO, stream=True) as stream:
        assert next(stream).choices[0].delta.content == "first"
        engine.gate.set()
        with pytest.raises(openai.APIError, match=r"broke off|mid-reply"):
            next(stream)


def test_audio_that_breaks_off_is_no_success_and_a_caller_who_leaves_ends_the_stream(engine, target, proxy):
    left = threading.Event()

    async def chunks(count):
        try:
            for _ in range(count):
                yield b"\0" * 1000
                await asyncio.sleep(0.005)
            raise ConnectionError
        finally:
            left.set()

    front, body = proxy(target), {"input": "Hi", "stream_format": "audio", "response_format": "pcm"}
    engine.reply(SPEECH, StreamingResponse(chunks(10**6), media_type="audio/pcm"))
    with front.stream("POST", SPEECH, json=body) as reply:
        assert next(reply.iter_bytes())
    wait_until(left.is_set)
    engine.reply(SPEECH, StreamingResponse(chunks(2), media_type="audio/pcm"))
    with pytest.raises(httpx.RemoteProtocolError):
        front.post(SPEECH, json=body)


def test_sdk_resends_no_generation(engine, target, proxy):
    engine.gate.clear()
    with pytest.raises(openai.APIStatusError, match="not sent again") as caught:
        proxy(target, timeout=0.3).sdk.chat.completions.create(**HELLO)
    assert (caught.value.status_code, len(engine.seen)) == (504, 1)
    engine.gate.set()
    engine.reply(CHAT, refusal(429, "Full."))
    assert "x-should-retry" not in proxy(target).post(CHAT, json=HELLO).headers
    assert "Could not connect" in error_of(proxy(f"http://127.0.0.1:{free_port()}").get("/v1/models"), 502)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.test:8000"}, 403),
        ({"Host": "localhost.rebound.test"}, 403),
        ({"Origin": "https://page.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_only_the_proxys_own_page_may_call(engine, client, proxy, headers, status):
    front = proxy(client.url)
    assert front.get(VOICES, headers=headers).status_code == status
    assert handshake(front, headers).status_code == (101 if status == 200 else status)
    wait_until(lambda: len(engine.seen) == 2 * (status == 200))


def test_a_link_opens_the_page_and_no_reply_runs_as_one(engine, client, proxy):
    front = proxy(client.url)
    page = front.get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert (page.status_code, "frame-ancestors 'none'" in page.headers["content-security-policy"]) == (200, True)
    engine.reply("/v1/responses/a", Response("<script></script>", media_type="text/html"))
    assert front.get("/v1/responses/a").headers["content-security-policy"] == "sandbox"


def test_only_the_playgrounds_files_are_served_without_the_key(engine, client, proxy):
    front = proxy(client.url, key="sk-right")
    for headers in ({}, {"Authorization": "Bearer sk-wrong"}, {"Authorization": b"Bearer \xff"}):
        for path in ("/v1/models", "/playground/upstream.json"):
            assert "OPENAI_API_KEY" in error_of(front.get(path, headers=headers), 401)
        assert front.get("/", headers=headers).status_code == 200
    assert [card.id for card in front.sdk.with_options(api_key="sk-right").models.list()] == ["base"]


def test_socket_needs_the_key_which_goes_no_further(engine, proxy, logged):
    logged.set_level("INFO")
    front = proxy(engine.url, key="sk-right")
    for headers in ({}, {"Authorization": "Bearer sk-wrong"}):
        answer = handshake(front, headers)
        assert (answer.status_code, b"OPENAI_API_KEY" in answer.body, engine.seen) == (401, True, [])
    assert handshake(front, {"Authorization": "Bearer sk-right"}).status_code == 101
    assert "sk-right" not in f"{engine.last}{logged.text}"


def test_socket_carries_both_kinds_of_frame_both_ways_at_once(engine, socket_target, proxy):
    async def greet_and_echo(websocket):
        await websocket.send_text("first")
        await engine._echo(websocket)

    engine.handlers[SOCKET], frames = greet_and_echo, ["grüß", b"\x00\xff", b"text", bytes(2**21)]
    with proxy(socket_target).socket(f"{SOCKET}?a=b%20c&d=1") as caller:
        assert caller.recv(30) == "first"
        for frame in frames:
            caller.send(frame)
        assert [caller.recv(30) for _ in frames] == frames
    assert engine.last.query == "a=b%20c&d=1"
    wait_until(lambda: engine.frames[-1][0] == 1000)


@pytest.mark.parametrize(("code", "reason"), [(4000, "Zu spät."), (1011, "x" * 123), (1000, "Done.")])
def test_targets_close_reaches_the_caller(engine, socket_target, proxy, code, reason):
    async def close(websocket):
        await websocket.send_bytes(b"last")
        await websocket.close(code, reason)

    engine.handlers[SOCKET] = close
    is_lost = code == 1000 and "://" not in socket_target  # SageMaker reports no normal close
    with proxy(socket_target).socket(SOCKET) as caller:
        assert closing_of(caller) == ([b"last"], code, "" if is_lost else reason)


def test_container_waits_for_a_caller_who_does_not_read(engine, proxy):
    async def flood(websocket):
        for _ in range(120):
            await websocket.send_bytes(os.urandom(2**20))
            engine.frames.append(None)

    engine.handlers[SOCKET] = flood
    with proxy(engine.url).socket(SOCKET, max_queue=1, compression=None) as caller:
        sent = 0
        while sent != (sent := len(wait_until(lambda: engine.frames))):
            time.sleep(0.5)
        assert sent < 80
        assert len(closing_of(caller)[0]) == 120


def test_callers_close_reaches_a_container_and_so_does_a_lost_connection(engine, proxy):
    front = proxy(engine.url)
    with front.socket(SOCKET) as caller:
        caller.close(4001, "Hung up.")
    wait_until(lambda: engine.frames == [(4001, "Hung up.")])
    with front.socket(SOCKET) as caller:
        caller.socket.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: engine.frames[1:] == [(1001, "")])


def test_socket_that_cannot_be_served_says_why(engine, proxy):
    with proxy(engine.url, is_async=True).socket(SOCKET) as caller:
        _, code, reason = closing_of(caller)
    assert (code, "--mode async" in reason, engine.seen) == (1008, True, [])
    answer = handshake(proxy(f"http://127.0.0.1:{free_port()}"), {})
    assert (answer.status_code, b"Could not open" in answer.body) == (502, True)
    with proxy(engine.url, timeout=0.5).socket(SOCKET) as caller:
        _, code, reason = closing_of(caller)
    assert (code, reason[:15]) == (1011, "Nothing arrived")


def test_command_tells_the_playground_its_tenant_and_that_there_is_a_key_but_not_the_key():
    options = ["http://127.0.0.1:1", "--port", "0", "--key", "none", "--tenant", "acme", "--api-key", "hidden"]
    with subprocess.Popen([sys.executable, "-m", "omni_sm_serve", "proxy", *options], stdout=subprocess.PIPE) as proxy:
        try:
            with Client(proxy.stdout.readline().split()[1].decode()) as client:
                told = client.get("/playground/upstream.json")
        finally:
            proxy.terminate()
    assert (told.json()["tenant"], told.json()["has_api_key"], "hidden" in told.text) == ("acme", True, False)
