import gc
import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_sm_serve.errors import TooLargeError
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.protocol import jsoncodec, limits
from tests.support.fake_engine import AUTOREGRESSIVE
from tests.support.files import hosted
from tests.support.media import b64, data_url, png
from tests.support.servers import closing_of, error_of, wait_until

SYNC, EDITS, IMAGES = "/v1/videos/sync", "/v1/images/edits", "/v1/images/generations"
CHAT, SPEECH = "/v1/chat/completions", "/v1/audio/speech"
RIFE = "frame_interpolation_model_path"


def chat(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "model-secret").write_text("x")  # begins like the model directory's own path
    return str(tmp_path / "model-secret")


def test_paths_and_hub_ids_outside_the_roots_are_refused_by_every_door(client, engine, model_dir, outside):
    (model_dir / "link").symlink_to(outside)
    paths = (outside, f"{model_dir}/link", f"{model_dir}/../model-secret", f"file://{outside}", f"{model_dir}/missing")
    for path in (*paths, "someone/model", "https://media.example/../../x", "\0"):
        for request in (
            {"body": {RIFE: path}},
            {"body": {"extra_params": {"edge": {"control_path": path}}}},
            {"body": {"extra_params": json.dumps({"audio_path": {"person1": path}})}},
            {"body": {"extra_body": {RIFE: path}}},
            {"body": {"extra_params": {"audio_path": {"tools": path}}}},
            {"body": {"extra_params": {"input_json": path}}},
            {"data": {RIFE: [path, str(model_dir)]}},
            {"data": {"extra_params[image_path]": path}},
            {"files": {RIFE: (None, path)}},
        ):
            error_of(client.invoke(SYNC, **request), 403)
    for value in (12345, {"a": 1}, ["x"]):  # a form would turn these into text
        error_of(client.invoke(SYNC, {RIFE: value}), 403)
    error_of(client.invoke(SYNC, {"image_reference": "file://[x"}), 403)
    for path in paths:
        error_of(client.post(IMAGES, json={"extra_params": {"image_path": [path]}}), 403)
        error_of(client.post(CHAT, json={"extra_body": {"extra_args": {"video_path": path}}}), 403)
        error_of(client.post(CHAT, json={"additional_information": {"ref_audio": [path]}}), 403)
        error_of(client.invoke(None, chat({"type": "video_url", "video_url": {"url": path}})), 403)
        error_of(client.invoke(None, chat({"audio": path})), 403)
    assert engine.seen == []


def test_paths_inside_the_roots_pass_resolved(start, engine, model_dir, tmp_path):
    (tmp_path / "media").mkdir()
    (tmp_path / "media/a.wav").touch()
    client = start(SM_VLLM_ALLOWED_LOCAL_MEDIA_PATH=str(tmp_path / "media"))
    client.invoke(SYNC, {RIFE: f"{model_dir}/adapters/../transformer"})
    assert engine.last.fields[RIFE] == f"{model_dir}/transformer"
    client.invoke(SPEECH, {"ref_audio": f"file://{tmp_path}/media/a.wav"})
    assert engine.last.fields["ref_audio"] == f"file://{tmp_path}/media/a.wav"


def test_what_only_looks_like_a_path_passes(start, engine):
    engine.profile = AUTOREGRESSIVE
    client = start()
    tool = {"type": "function", "function": {"parameters": {"properties": {"file_path": {"default": "/etc/hosts"}}}}}
    bodies = [
        {"messages": [{"role": "user", "content": "/etc/hosts"}], "tools": [tool], "audio": {"format": "audio/pcm"}},
        {"text": {"format": {"schema": tool["function"]["parameters"]}}, "session": {"tools": [tool]}},
        {"audio": b64(b"\xff" * 480), "ref_audio": b64(b"\xff" * 160), "audios": b64(b"\xfe\xff" * 30)},
        chat({"type": "tool_use", "input": {"file_path": "/etc/hosts"}}),
        chat({"image": b64(b"\xff\xd8\xff\xe0 a JPEG")}),
        chat({"type": "image_url", "image_url": {"url": data_url(png()), "detail": "high"}}),
    ]
    for body in bodies:
        assert client.post(CHAT, json=body).status_code == 200
        assert engine.last.fields == body


def test_repeated_json_key_reaches_the_engine_only_as_checked(client, engine, outside):
    client.invoke(IMAGES, content=f'{{"extra_params": {{"image_path": "{outside}"}}, "extra_params": {{}}}}')
    assert engine.last.body == b'{"extra_params":{}}'
    error_of(client.invoke(IMAGES, content=f'{{"extra_params": {{"image_p\\u0061th": "{outside}"}}}}'), 403)


def test_media_domains_hold_for_the_fields_that_the_engine_leaves_open(start, engine):
    client = start(SM_VLLM_ALLOWED_MEDIA_DOMAINS='["media.example", "cdn.example"]')

    def requests(url):
        yield client.invoke(SYNC, {"image_reference": {"image_url": url}})
        yield client.invoke(SYNC, data={"video_reference": json.dumps([{"video_url": url}])})
        yield client.invoke(SYNC, data={"audio_reference[audio_url]": url})
        for name in ("url", "url[]", "mask", "mask_image", "reference_image"):
            yield client.post(EDITS, data={name: [url, "https://media.example/ok"]})
        yield client.post(CHAT, json=chat({"type": "audio_url", "audio_url": {"url": url}}))

    hosts = [
        "other.example",
        "media.example.other.example",
        "media.example@other.example",
        "other.example\\@media.example",
    ]
    for url in [
        *(f"https://{host}/a" for host in hosts),
        " HTTP://other.example",
        "ftp://media.example/a",
        "http://[x",
    ]:
        for response in requests(url):
            error_of(response, 403)
    assert engine.seen == []
    with hosted(image=png()) as url:
        reply = start(SM_VLLM_ALLOWED_MEDIA_DOMAINS="localhost").invoke(
            EDITS, {"url": f"{url}/image?b=c".replace("127.0.0.1", "LocalHost")}
        )
    assert reply.status_code == 200


def test_api_key_holds_by_every_door(start, engine, logged):
    client = start(SM_VLLM_API_KEY='["first", "second"]')
    assert "strips the Authorization header" in logged.text
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic first"}):
        error_of(client.invoke(IMAGES, {}, headers=headers), 401)
        for path in (IMAGES, "/invocations", "/adapters", "/tokenize", "/unknown"):
            error_of(client.post(path, json={}, headers=headers), 401)
        with client.socket("/v1/realtime", additional_headers=headers) as websocket:
            assert closing_of(websocket)[1] == 1008
    assert engine.seen == []
    assert [client.get(path).status_code for path in ("/ping", "/health", "/metrics")] == [200] * 3
    assert client.invoke(IMAGES, {}, headers={"Authorization": "bearer second"}).status_code == 200
    assert engine.last.headers["authorization"] == "Bearer first"


def test_body_size_is_limited_declared_or_chunked(start, engine):
    client = start(OMNI_SM_MAX_BODY_MB="1")
    assert "1 MB" in error_of(client.invoke(IMAGES, content=bytes(2**20 + 1)), 413)
    assert "1 MB" in error_of(client.invoke(IMAGES, content=iter([bytes(2**19)] * 3)), 413)
    assert client.invoke(IMAGES, content=iter([b"{", b" " * (2**20 - 2), b"}"])).status_code == 200


def test_json_depth_elements_and_prompt_length_are_limited(client, engine):
    assert "64 levels" in error_of(client.invoke(IMAGES, content=b'{"a":' + b"[" * 100_000), 413)
    assert "64 levels" in error_of(client.invoke(SYNC, data={"extra_params": '{"a":' + "[" * 100}), 413)
    assert "150,000" in error_of(client.invoke(IMAGES, {"a": [0] * 150_001}), 413)
    long = "a" * 32_001
    for route, body in [
        (IMAGES, {"prompt": long}),
        (SYNC, {"prompt": "a", "negative_prompt": "a" * 1_000_000}),
        (SYNC, {"prompt": {"a": long}}),
        (CHAT, chat({"type": "text", "text": long})),
        ("/v1/audio/generate", {"input": long}),
    ]:
        assert "32,000" in error_of(client.invoke(route, body), 413)
    assert engine.seen == []
    assert client.invoke(IMAGES, {"prompt": '[{\\"' * 8000, "note": ",[" * 300_000}).status_code == 200


@given(st.integers(60, 68), st.text('[]{}\\",', max_size=30), st.integers(0, 40))
def test_depth_is_counted_outside_strings_across_slices(depth, text, shift):
    padding = "." * (jsoncodec.SLICE - 20 - shift)
    data = f'{{"a": {json.dumps(padding + text * 3)}, "b": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'.encode()
    try:
        assert jsoncodec.decode(data) == json.loads(data)
        refused = False
    except TooLargeError:
        refused = True
    assert refused == (depth > limits.JSON_DEPTH)


def test_stalled_upload_is_refused(client, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_PAUSE_SECONDS", 0.05)
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=10) as caller:
        caller.sendall(b"POST /invocations HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{")
        assert caller.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_refused_request_lets_go_of_its_body_without_the_garbage_collector(start, engine):
    client = start(OMNI_SM_REQUEST_TIMEOUT="0.1")
    gc.collect()
    gc.disable()
    try:
        error_of(client.invoke(IMAGES, {"lora": "ink"}), 400)
        engine.gate.clear()
        error_of(client.invoke(IMAGES, {}), 504)
        wait_until(lambda: not any(type(item) is Call and item.route.path == IMAGES for item in gc.get_objects()))
    finally:
        gc.enable()


def test_text_is_limited_apart_from_inline_media():
    with pytest.raises(TooLargeError, match="12 MiB"):
        jsoncodec.decode(json.dumps({"note": "word " * 2_600_000}).encode())
    frames = {"frames": [data_url(bytes([index % 256]) * 50_000) for index in range(210)]}  # 14 MB
    assert json.loads(b"".join(jsoncodec.encode(jsoncodec.decode(json.dumps(frames).encode())))) == frames
