"""What the gateway bounds or refuses without any setting, so that no caller blocks, misleads or overwrites another."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from starlette.responses import JSONResponse, Response

from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.gateway.handlers import transform
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request.guards import Guards
from omni_sm_serve.protocol import limits
from omni_sm_serve.serve.socket_protocol import bounded_protocol
from omni_sm_serve.settings import Settings
from tests.support.adapters import write_adapter
from tests.support.fake_engine import AUTOREGRESSIVE, KNOWN, FakeEngine, opened
from tests.support.media import b64, png, wav
from tests.support.sagemaker import BUCKET
from tests.support.servers import ATTRIBUTES, Client, error_of, run_app, wait_until

IMAGES, EDITS, SYNC, JOBS = "/v1/images/generations", "/v1/images/edits", "/v1/videos/sync", "/v1/videos"
SPEECH, VOICES, CHAT = "/v1/audio/speech", "/v1/audio/voices", "/v1/chat/completions"
SPEAKER = replace(AUTOREGRESSIVE, main_route=SPEECH)
LINES = {"Content-Type": "application/jsonlines"}


@pytest.mark.parametrize("text", ["a" * 5_000_000, "word " * 1_000_000], ids=["like base64", "words"])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        *((SPEECH, lambda text, name=name: {name: text}) for name in ("input", "instructions", "ref_text", "voice")),
        (f"{SPEECH}/batch", lambda text: {"items": [{"input": text[:30_000]}] * 4}),
        (f"{SPEECH}/batch", lambda text: {"items": [{"input": text[:40_000]}]}),
        (CHAT, lambda text: {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]}),
        (CHAT, lambda text: {"messages": [], "tools": [{"function": {"description": text}}]}),
        (CHAT, lambda text: {"messages": [], "tools": [{"properties": {"image": {"description": text}}}]}),
        (CHAT, lambda text: {"messages": [{"role": text}]}),
        (CHAT, lambda text: {"messages": [], "stop": [text]}),
        (SPEECH, lambda text: {"extra_params": {"instruct": text}}),
        ("/tokenize", lambda text: {"prompt": text}),
        (VOICES, lambda text: {"speaker_description": text}),
    ],
)
def test_every_text_has_a_limit(start, engine, route, body, text):
    engine.profile = SPEAKER
    assert "characters; the limit is" in error_of(start().invoke(route, body(text)), 413)
    assert engine.seen == []


def test_media_in_a_conversation_does_not_count_as_text(start, engine):
    engine.profile, sound = AUTOREGRESSIVE, b64(wav(30))
    parts = [{"type": "input_audio", "input_audio": {"data": sound}}, {"type": "text", "text": "a " * 400_000}]
    assert start().invoke(CHAT, {"messages": [{"role": "user", "content": parts}]}).status_code == 200


@pytest.mark.parametrize("route", [SYNC, JOBS])
def test_product_of_size_frames_and_steps_is_bounded(client, route):
    def video(size, frames, steps):
        return client.invoke(route, {"prompt": "a", "size": size, "num_frames": frames, "num_inference_steps": steps})

    assert "OMNI_SM_MAX_WORK" in error_of(video("7680x4320", 2000, 1000), 400)
    assert video("3840x2160", 241, 50).status_code == 200


def test_realtime_endpoint_ends_work_in_time_unless_the_call_is_for_a_stream(start, engine, monkeypatch):
    monkeypatch.setattr(limits, "REALTIME_SECONDS", 0.3)
    client = start(OMNI_SM_REALTIME="true")
    engine.gate.clear()
    with ThreadPoolExecutor() as pool:
        streams = [
            pool.submit(client.invoke, IMAGES, {"stream": True}),
            pool.submit(client.invoke, IMAGES, {}, attributes="stream=true"),
        ]
        wait_until(lambda: len(engine.seen) == 2)
        assert "stream=true" in error_of(client.invoke(IMAGES, {}), 504)
        engine.gate.set()
    assert [reply.result().status_code for reply in streams] == [200, 200]


def test_what_one_of_several_instances_would_keep_to_itself_is_refused(start, engine):
    client = start(OMNI_SM_MANY_INSTANCES="true")
    for route in (VOICES, JOBS):
        assert "OMNI_SM_STORE" in error_of(client.invoke(route, {"prompt": "a"}), 400)
    assert engine.seen == []
    assert client.invoke(SYNC, {"prompt": "a"}).status_code == 200


def test_warm_up_that_the_engine_fails_stops_start_up(start, engine):
    engine.reply(IMAGES, JSONResponse({"detail": "CUDA error"}, 500))
    client = start(ready=False, OMNI_SM_WARMUP="")
    assert "CUDA error" in wait_until(lambda: (text := client.get("/ping").text).count("failed:") and text)


def test_engine_stays_on_loopback_unless_its_stages_are_on_several_hosts():
    def environment(**variables):
        settings = Settings.from_env({"SM_VLLM_MODEL": "org/model", **variables})
        return engine_command(settings, port=1, version="0.28.0", scratch="/s", environ=variables).environment

    assert (environment()["VLLM_HOST_IP"], environment()["NCCL_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
    assert "NCCL_SOCKET_IFNAME" not in environment(SM_VLLM_OMNI_MASTER_ADDRESS="10.0.0.1")


def test_paths_are_checked_off_the_event_loop(client, model_dir, monkeypatch):
    threads, resolve = [], Guards.resolve_paths

    def noting(*arguments):
        threads.append(threading.current_thread().name)
        return resolve(*arguments)

    monkeypatch.setattr(Guards, "resolve_paths", noting)
    assert client.invoke(IMAGES, {"extra_params": {"image_path": str(model_dir)}}).status_code == 200
    assert threads == ["omni-sm-disk"]


def test_ignored_fields_are_in_a_json_reply_too(start, engine):
    engine.profile = KNOWN
    client, body = start(), {"image": b64(png())}
    assert client.invoke(EDITS, body | {"colour": "red"}).json()["ignored_fields"] == ["colour"]
    assert "ignored_fields" not in client.invoke(EDITS, body).json()


@pytest.mark.parametrize(("rate", "stated"), [(22050, "; rate=22050"), (None, "")])
def test_raw_audio_states_its_rate_only_if_that_is_known(start, engine, rate, stated):
    engine.profile = replace(SPEAKER, abilities=Abilities(sample_rate=rate))
    engine.reply(SPEECH, Response(b"\0\0", media_type="audio/pcm"))
    assert start().invoke(SPEECH, {"input": "Hi."}).headers["content-type"] == f"audio/pcm{stated}"


def test_rate_is_learned_from_the_warm_up(start, engine):
    engine.profile = SPEAKER
    engine.reply(SPEECH, Response(wav(1, 16000), media_type="audio/wav"))
    client = start(OMNI_SM_WARMUP="")
    engine.reply(SPEECH, Response(b"\0\0", media_type="audio/pcm"))
    assert client.invoke(SPEECH, {"input": "Hi."}).headers["content-type"] == "audio/pcm; rate=16000"


@pytest.mark.parametrize("failing", [[CHAT], [CHAT, "/v1/unload_lora_adapter"], ["/v1/load_lora_adapter"]])
def test_name_whose_registration_failed_never_serves_that_adapter(start, engine, model_dir, failing):
    held, broken = {}, []

    async def answer(request, seen):
        name, status = seen.fields.get("lora_name"), 200
        if seen.path == "/v1/load_lora_adapter":
            status = 400 if name in held else 200
            held.setdefault(name, seen.fields["lora_path"])
        elif seen.path == "/v1/unload_lora_adapter" and seen.path not in broken:
            del held[name]
        return JSONResponse({"from": held.get(seen.fields.get("model"))}, 500 if seen.path in broken else status)

    engine.profile = AUTOREGRESSIVE
    engine.handlers |= dict.fromkeys((CHAT, "/v1/load_lora_adapter", "/v1/unload_lora_adapter"), answer)
    client = start(SM_VLLM_ENABLE_LORA="true", OMNI_SM_WARMUP="")
    first, second = (str(write_adapter(model_dir / name)) for name in "ab")
    broken += failing
    assert client.post("/adapters", json={"name": "x", "src": first}).is_error
    broken.clear()
    assert client.post("/adapters", json={"name": "x", "src": second}).status_code == 200
    assert client.invoke(CHAT, {"model": "x", "messages": []}).json() == {"from": second}


def test_overlapping_bodies_that_fill_the_budget_all_end(start, engine):
    client = start(OMNI_SM_MAX_BODY_MB="1")
    body = b"\n".join([json.dumps({"route": EDITS, "extra": "A" * 510_000}).encode()] * 2)
    engine.gate.clear()
    with ThreadPoolExecutor(10) as pool:
        replies = [pool.submit(client.post, "/invocations", content=body, headers=LINES, timeout=40) for _ in range(10)]
        wait_until(lambda: client.metric("omni_sm_queue_bytes") >= 10 * len(body))
        engine.gate.set()
    assert {json.loads(line)["status"] for reply in replies for line in reply.result().iter_lines()} == {200}


def test_record_gives_up_on_the_engines_429(client, engine, monkeypatch):
    monkeypatch.setattr(transform, "RETRY_SECONDS", 0)
    engine.reply(IMAGES, JSONResponse({"detail": "Over quota."}, 429))
    assert (client.post("/invocations", content=b"{}", headers=LINES).json()["status"], len(engine.seen)) == (429, 5)


def test_only_a_few_sockets_receive_a_large_message_at_once():
    app, busy = FakeEngine(), []

    async def hold(websocket):
        busy.append(await websocket.receive_text())
        await opened(app.gate)
        await websocket.send_text(str(len(busy[-1])))
        await websocket.receive()

    def talk(text):
        with client.socket("/") as websocket:
            websocket.send(text)
            return int(websocket.recv(30))

    app.handlers["/"] = hold
    app.gate.clear()
    as_in_serve = {"ws": bounded_protocol(limits.MIB), "ws_per_message_deflate": False}
    with run_app(app, **as_in_serve) as url, Client(url) as client, ThreadPoolExecutor(7) as pool:
        large = [pool.submit(talk, "a" * 3_000_000) for _ in range(6)]
        wait_until(lambda: len(busy) == 2)
        pool.submit(talk, "small")
        wait_until(lambda: "small" in busy)
        time.sleep(0.2)
        assert len(busy) == 3
        app.gate.set()
    assert (len(busy), [reply.exception() for reply in large]) == (7, [None] * 6)


def test_socket_that_pings_after_a_large_message_stays_open(monkeypatch):
    async def slowly(websocket):
        async for text in websocket.iter_text():
            await asyncio.sleep(0.1)
            await websocket.send_text(text[:5])

    monkeypatch.setattr(limits, "UPLOAD_PAUSE_SECONDS", 0.5)
    app = FakeEngine()
    app.handlers["/"] = slowly
    as_in_serve = {"ws": bounded_protocol(limits.MIB), "ws_per_message_deflate": False}
    with run_app(app, **as_in_serve) as url, Client(url) as client, client.socket("/") as websocket:
        for text in ("a" * 3_000_000, "again"):
            websocket.send(text)
            for _ in range(12):
                websocket.ping()
                time.sleep(0.1)
            assert websocket.recv(10) == text[:5]


@pytest.fixture
def writer(start, bucket):
    return start(OMNI_SM_S3_PREFIXES=f"s3://{BUCKET}", OMNI_SM_MAX_BODY_MB="1")


def stored(bucket, key):
    return bucket.get_object(Bucket=BUCKET, Key=key)["Body"].read()


def test_preflight_writes_no_output(writer, engine, bucket):
    bucket.put_object(Bucket=BUCKET, Key="kept.wav", Body=b"mine")
    assert writer.options(SPEECH, headers={ATTRIBUTES: f"output=s3://{BUCKET}/kept.wav"}).status_code == 400
    assert (stored(bucket, "kept.wav"), engine.seen) == (b"mine", [])


def test_result_does_not_replace_that_of_a_request_that_was_sent_later(writer, engine, bucket):
    def speak(sound, attribute):
        engine.reply(SPEECH, Response(sound, media_type="audio/wav"))
        return writer.invoke(SPEECH, {}, attributes=f"output=s3://{BUCKET}/ordered.wav,{attribute}").status_code

    assert [
        speak(b"first", "output_order=1"),
        speak(b"third", "output_order=3"),
        speak(b"second", "output_order=2"),
    ] == [
        200,
        200,
        409,
    ]
    assert stored(bucket, "ordered.wav") == b"third"
    assert (speak(b"plain", ""), stored(bucket, "ordered.wav")) == (200, b"plain")


def test_finished_render_is_stored_although_uploads_have_filled_the_budget(writer, engine, bucket):
    engine.reply(SPEECH, Response(bytes(500_000), media_type="audio/wav"))
    engine.gate.clear()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(writer.invoke, SPEECH, {}, attributes=f"output=s3://{BUCKET}/done.wav")
        wait_until(lambda: engine.seen)
        budget = writer.gateway._core.budget
        with ByteReservation(budget).holding(budget.limit):
            engine.gate.set()
            assert reply.result().status_code == 200
    assert len(stored(bucket, "done.wav")) == 500_000


def test_records_with_output_are_not_held_up_by_the_bodies_in_the_gateway(writer, bucket):
    budget, line = writer.gateway._core.budget, json.dumps({"route": SPEECH, "output": f"s3://{BUCKET}/record/"})
    with ByteReservation(budget).holding(budget.limit + 1):
        assert writer.post("/invocations", content=line, headers=LINES, timeout=20).json()["status"] == 200
