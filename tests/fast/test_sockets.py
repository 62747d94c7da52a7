import asyncio
import json
import time

import pytest

from omni_sm_serve.gateway.websocket import idle
from tests.support.servers import closing_of, wait_until

CHAT, VIDEO, OPENPI = "/v1/video/chat/stream", "/v1/realtime/video", "/v1/realtime/robot/openpi"


def test_unlisted_paths_are_closed_with_a_reason_and_no_frame(client, engine):
    for path in ("/invocations-bidirectional-stream", "/v1/audio/speech", "/" + "%E6%B5%B7" * 200):
        with client.socket(path) as websocket:
            frames, code, reason = closing_of(websocket)
        assert (frames, code, bool(reason)) == ([], 1008, True)
    assert engine.seen == []


def test_allowlist_can_be_replaced(start):
    client = start(OMNI_SM_WS_ALLOWED_PATHS="/custom")
    with client.socket("/custom") as websocket:
        websocket.send("hello")
        assert websocket.recv(10) == "hello"
    with client.socket(CHAT) as websocket:
        assert closing_of(websocket)[1] == 1008


def test_binary_json_goes_on_as_text_and_nothing_else_is_touched(client):
    config = '{"type":"session.config","voice":"海"}'
    with client.socket(CHAT) as websocket:
        for sent, expected in [
            (config.encode(), config),
            (config, config),
            (b"{\x00\xff", b"{\x00\xff"),
            (b"[1]", b"[1]"),
        ]:
            websocket.send(sent)
            assert websocket.recv(10) == expected
        websocket.send([config[:9].encode(), config[9:].encode()])  # SageMaker's PARTIAL parts
        assert websocket.recv(10) == config
    with client.socket(OPENPI) as websocket:
        websocket.send(config.encode())
        assert websocket.recv(10) == config.encode()


def test_query_code_and_reason_reach_the_engine(client, engine):
    with client.socket("/v1/realtime?duplex=1&model=a%2Fb") as websocket:
        websocket.close(4001, "bye")
    assert wait_until(lambda: engine.frames) == [(4001, "bye")]
    assert engine.last.query == "duplex=1&model=a%2Fb"


@pytest.mark.parametrize(
    ("last", "close", "expected"),
    [
        ({"type": "note"}, (4002, "busy"), (4002, "busy")),
        ({"type": "session.done"}, None, (1000, "")),
        ({"type": "error", "message": "No video stage"}, None, (1011, "No video stage")),
        ({"type": "note", "text": {"type": "session.done"}}, None, (1011, "The engine dropped the socket.")),
    ],
)
def test_how_the_engine_ends_a_socket(client, engine, last, close, expected):
    async def handler(websocket):
        await websocket.send_json(last)
        if close:
            await websocket.close(*close)

    engine.handlers[VIDEO] = handler
    with client.socket(VIDEO) as websocket:
        frames, *closing = closing_of(websocket)
    assert ([json.loads(frame) for frame in frames], tuple(closing)) == ([last], expected)


def test_adapter_in_the_first_message(start, model_dir):
    client = start(SM_VLLM_ENABLE_LORA="true")
    for choice in ({"lora": "ink"}, {"model": "ink"}, {"sampling_params": {"lora": {"name": "ink", "int_id": 1}}}):
        with client.socket(VIDEO) as websocket:
            websocket.send(json.dumps({"type": "session.start", **choice}).encode())
            start_message = json.loads(websocket.recv(10))
            websocket.send('{"type":"session.ping"}')
            assert websocket.recv(10) == '{"type":"session.ping"}'
        assert start_message["lora"]["path"] == str(model_dir / "adapters/ink")
        assert "model" not in start_message


def test_stray_keys_in_later_messages_are_held_against_the_sessions_adapter(start):
    with start(SM_VLLM_ENABLE_LORA="true").socket(VIDEO) as websocket:
        for message in ({"type": "session.start", "lora": "ink"}, {"type": "session.ping", "lora_name": "ink"}):
            websocket.send(json.dumps(message))
            assert json.loads(websocket.recv(10))["type"] == message["type"]
        websocket.send('{"type": "session.ping", "lora_scale": 0.2}')
        assert "'lora_scale'" in closing_of(websocket)[2]


def test_refused_messages_never_reach_the_engine(start, engine):
    client = start(SM_VLLM_ENABLE_LORA="true", SM_VLLM_ALLOWED_MEDIA_DOMAINS="media.example")
    start_with = '{"type": "session.start", %s}'
    cases = [
        ("/v1/audio/speech/stream", '{"type": "session.config", "model": "ink"}', "ignore an adapter"),
        ("/v1/realtime", '{"type": "session.update", "session": {"model": "ink"}}', "ignore an adapter"),
        (VIDEO, '{"type": "session.interaction", "lora": "ink"}', "only in session.start"),
        (VIDEO, start_with % '"lora": "nope"', "Unknown adapter"),
        (VIDEO, start_with % '"sampling_params": {"frame_interpolation_model_path": "a/b"}', "local path"),
        (VIDEO, start_with % '"image_reference": {"image_url": "https://other.example/a"}', "other.example"),
        (VIDEO, start_with % '"seed": NaN, "frame_interpolation_model_path": "a/b"', "not valid JSON"),
        (VIDEO, " " * 300_000 + start_with % '"frame_interpolation_model_path": "a/b"', "local path"),
    ]
    for path, message, hint in cases:
        with client.socket(path) as websocket:
            websocket.send(message)
            frames, code, _ = closing_of(websocket)
        assert code == 1008
        assert hint in json.loads(frames[0])["message"]
    with client.socket("/v1/realtime?model=ink") as websocket:
        assert closing_of(websocket)[1] == 1008
    assert all(isinstance(frame, tuple) for frame in engine.frames)


def test_message_size_is_limited(client, monkeypatch):
    monkeypatch.setattr("omni_sm_serve.protocol.limits.SOCKET_MESSAGE_BYTES", 1000)
    with client.socket(OPENPI) as websocket:
        websocket.send(bytes(1001))
        assert closing_of(websocket)[1] == 1009
    wait_until(lambda: client.metric("omni_sm_open_sockets") == 0)


def test_silent_socket_is_closed_at_both_ends_with_the_reason(start, engine):
    client = start(OMNI_SM_SOCKET_IDLE_TIMEOUT="0.2")
    with client.socket(CHAT, ping_interval=0.02) as websocket:
        assert closing_of(websocket) == ([], 1008, "Idle for 0.2 s (OMNI_SM_SOCKET_IDLE_TIMEOUT).")
    assert wait_until(lambda: engine.frames)
    wait_until(lambda: client.metric("omni_sm_open_sockets") == 0)


@pytest.mark.parametrize(
    ("path", "questions", "early", "last"),
    [
        (VIDEO, ["session.start"], "error", "session.done"),
        (CHAT, ["video.query"], "response.text.done", "response.audio.done"),
        ("/v1/realtime", ["input_audio_buffer.commit"], "transcription.delta", "response.audio.done"),
        ("/v1/duplex", ["input.commit", "response.create"], "response.created", "response.listen"),
        (OPENPI, ["observation", "observation"], "action", "action"),
    ],
)
def test_socket_is_not_idle_while_the_engine_works(start, engine, path, questions, early, last):
    async def slow(websocket):
        for _ in questions:
            await websocket.receive()
        await websocket.send_json({"type": early})
        await asyncio.sleep(0.5)
        await websocket.send_json({"type": last})
        await websocket.receive()

    engine.handlers[path] = slow
    with start(OMNI_SM_SOCKET_IDLE_TIMEOUT="0.2").socket(path) as websocket:
        for question in questions:
            websocket.send(json.dumps({"type": question}))
        frames, code, _ = closing_of(websocket)
    assert ([json.loads(frame)["type"] for frame in frames], code) == ([early, last], 1008)


def test_an_answer_is_not_awaited_for_ever(start, monkeypatch):
    monkeypatch.setattr(idle, "OWED_SECONDS", 0.1)
    with start(OMNI_SM_SOCKET_IDLE_TIMEOUT="0.1").socket(CHAT) as websocket:
        websocket.send('{"type":"video.query"}')
        assert closing_of(websocket)[1] == 1008


@pytest.mark.parametrize("talker", ["caller", "engine"])
def test_messages_either_way_keep_a_socket_open(start, engine, talker):
    async def handler(websocket):
        for _ in range(12):
            if talker == "engine":
                await asyncio.sleep(0.05)
                await websocket.send_bytes(b"audio")
            else:
                await websocket.receive()
        await websocket.close(4000)

    engine.handlers[CHAT] = handler
    with start(OMNI_SM_SOCKET_IDLE_TIMEOUT="0.4").socket(CHAT) as websocket:
        for _ in range(12 if talker == "caller" else 0):
            time.sleep(0.05)
            websocket.send(b"audio")
        assert closing_of(websocket)[1] == 4000


def test_idle_timeout_of_zero_is_no_limit(start):
    with start(OMNI_SM_SOCKET_IDLE_TIMEOUT="0").socket(CHAT) as websocket:
        time.sleep(0.1)
        websocket.send("still there")
        assert websocket.recv(10) == "still there"
