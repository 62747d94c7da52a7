"""The client and the command, to a container and through the local SageMaker, in front of the fake engine."""

import json
import os
import re
import subprocess
import sys

import boto3
import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse
from typer.testing import CliRunner

from omni_sm_serve import aws
from omni_sm_serve.aws import features
from omni_sm_serve.cli import app
from omni_sm_serve.errors import InvocationError, InvocationTimeoutError, OmniError
from tests.support.fake_engine import opened
from tests.support.media import b64, data_url, png, sound_of, wav
from tests.support.sagemaker import BUCKET, local_sagemaker, skip_without
from tests.support.servers import ATTRIBUTES

SPEECH, SOCKET, CHAT = "/v1/audio/speech", "/v1/audio/speech/stream", "/v1/chat/completions"
HTTP_MODES = ("invoke", "invoke_stream", "invoke_async")
SOUND = wav(0.1)

pytestmark = pytest.mark.usefixtures("s3")


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: CliRunner().invoke(app, ["invoke", *arguments], **options)


def skip_without_bidirectional_client(target):
    if "://" not in target:
        skip_without(features.BIDIRECTIONAL)


def test_each_http_mode_gives_the_file_or_the_containers_message(engine, target):
    if "://" not in target:
        skip_without(features.INLINE_ASYNC)
    caller = aws.Client(target)
    for mode in HTTP_MODES:
        engine.reply(SPEECH, Response(SOUND, media_type="audio/wav"))
        result = getattr(caller, mode)(SPEECH, {"input": "Hi"})
        assert result.media == (aws.Media("audio/wav", SOUND),)
        assert len(result.documents) == (2 if mode == "invoke_stream" else 0)
        engine.reply(SPEECH, JSONResponse({"detail": "No such voice."}, 422))
        with pytest.raises(InvocationError, match=r"^The container answered 422: No such voice\.$") as caught:
            getattr(caller, mode)(SPEECH, {"input": "Hi"})
        assert caught.value.status == 422


def test_nothing_is_sent_again_after_a_time_out(engine, target, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "5")
    engine.gate.clear()
    caller = aws.Client(target, timeout=0.1)
    for mode in ("invoke", "invoke_stream"):
        with pytest.raises(InvocationTimeoutError, match="not sent again"):
            getattr(caller, mode)(CHAT, {"messages": [], "user": mode})
    engine.gate.set()
    aws.Client(target).invoke(CHAT, {"messages": [], "user": "last"})
    users = [seen.fields["user"] for seen in engine.seen]
    assert len(users) == len(set(users))


def test_sagemakers_own_time_out_is_one_too(engine, client):
    engine.gate.clear()
    with local_sagemaker(client.url, timeout=0.05), pytest.raises(InvocationTimeoutError, match="asynchronous"):
        aws.Client("any").invoke(SPEECH, {"input": "Hi"})


def test_chunks_arrive_as_they_come_and_a_break_raises(engine, target):
    async def chunks():
        engine.gate.clear()
        yield b"first"
        await opened(engine.gate)
        raise ConnectionError

    engine.reply(SPEECH, StreamingResponse(chunks(), media_type="audio/pcm"))
    with aws.Client(target).open_stream(aws.Request(SPEECH, b'{"input": "Hi"}')) as stream:
        assert (stream.content_type, next(iter(stream))) == ("audio/pcm", b"first")
        engine.gate.set()
        with pytest.raises(InvocationError):
            list(stream)


def test_large_async_request_goes_through_s3_and_is_removed(engine, endpoint, s3):
    caller, image = aws.Client(endpoint), png(256, 256)
    body = {"prompt": "waves", "input_reference": image}
    with pytest.raises(InvocationError, match="--s3-input"):
        caller.invoke_async("/v1/videos/sync", body)
    progress = []
    result = caller.invoke_async("/v1/videos/sync", body, s3_input=f"s3://{BUCKET}/in", on_progress=progress.append)
    assert (result.media[0].suffix, engine.last.fields["input_reference"].data) == (".mp4", image)
    assert progress[0].startswith(f"Waiting for s3://{BUCKET}/async/")
    assert s3.list_objects_v2(Bucket=BUCKET, Prefix="in/")["KeyCount"] == 0


def test_async_time_out_says_where_the_result_will_be_and_keeps_the_request(engine, endpoint, s3):
    engine.gate.clear()
    with pytest.raises(InvocationTimeoutError, match=f"will be at s3://{BUCKET}/async/"):
        aws.Client(endpoint, timeout=0.5).invoke_async(SPEECH, {"input": "Hi"}, s3_input=f"s3://{BUCKET}/kept")
    assert s3.list_objects_v2(Bucket=BUCKET, Prefix="kept/")["KeyCount"] == 1


def test_conversation_gives_one_wav(engine):
    async def speak(websocket):
        engine.frames += [await websocket.receive_json() for _ in range(3)]
        for _ in range(2):
            await websocket.send_json({"type": "audio.start", "format": "wav"})
            await websocket.send_bytes(long)
        await websocket.send_json({"type": "session.done"})
        await websocket.receive()

    long, engine.handlers[SOCKET], caller = wav(3), speak, aws.Client(engine.url, timeout=20)
    (sound,) = caller.converse(f"{SOCKET}?a=b", {"input": "Hi", "voice": "ana"}).media
    assert sound_of(sound.data)[1].tobytes() == long[44:] * 2
    assert engine.last.query == "a=b"
    caller.converse(SOCKET, {"input": "Hi", "split_granularity": "sentence"})
    assert engine.frames[:4] == [
        {"type": "session.config", "voice": "ana", "split_granularity": "none"},
        {"type": "input.text", "text": "Hi"},
        {"type": "input.done"},
        {"type": "session.config", "split_granularity": "sentence"},
    ]


def test_conversation_gives_the_speech_and_a_refusal_gives_its_reason(engine, target):
    skip_without_bidirectional_client(target)
    engine.reply(SPEECH, Response(SOUND, media_type="audio/wav"))
    caller = aws.Client(target, timeout=20)
    assert caller.converse(SOCKET, {"input": "Hi"}).media == (aws.Media("audio/wav", SOUND),)
    with pytest.raises(InvocationError, match="not an allowed socket path") as caught:
        caller.converse("/v1/other", [{"type": "hello"}])
    assert caught.value.status == 1008


@pytest.mark.parametrize(
    ("sent", "answers"),
    [
        ("done cancel", "input.cancelled"),
        ("done cancel", "session.done input.cancelled"),
        ("done done cancel done", "session.done input.cancelled audio.done session.done"),
        ("done cancel done cancel done done", "input.cancelled input.cancelled session.done session.done"),
    ],
)
def test_conversation_ends_with_the_last_answer_whatever_a_cancel_has_cut(engine, sent, answers):
    async def answer(websocket):
        for kind in answers.split():
            await websocket.send_json({"type": kind})
        async for _ in websocket.iter_text():
            pass

    engine.handlers[SOCKET] = answer
    result = aws.Client(engine.url, timeout=20).converse(SOCKET, [{"type": f"input.{kind}"} for kind in sent.split()])
    assert [event["type"] for event in result.documents] == answers.split()


def test_conversation_that_is_cut_short_is_no_result(engine):
    async def leave_early(websocket):
        await websocket.send_bytes(SOUND)
        await websocket.close()

    engine.handlers[SOCKET] = leave_early
    with pytest.raises(InvocationError, match=r"before session\.done"):
        aws.Client(engine.url).converse(SOCKET, {"input": "Hi"})


def test_socket_keeps_frame_kinds_and_times_out(target):
    skip_without_bidirectional_client(target)
    with aws.Client(target, timeout=0.7).connect("/v1/realtime/robot/openpi") as socket:
        for frame in ("grüß", b"\x00\xff"):
            socket.send(frame)
            assert socket.receive() == frame
        with pytest.raises(InvocationTimeoutError):
            socket.receive()


def test_command_attaches_files_and_overwrites_nothing(engine, client, invoke, tmp_path):
    for name, data in {"a.png": png(4, 4), "b": png(5, 5), "prompt.txt": b"a cat\n", "output.png": b"old"}.items():
        (tmp_path / name).write_bytes(data)
    engine.reply("/v1/images/edits", JSONResponse({"data": [{"b64_json": b64(png())}]}))
    fields = ["prompt=@prompt.txt", "image=@a.png", "image=@b", "n:=1", "--attributes", "method=POST"]
    assert invoke(client.url, "/v1/images/edits", *fields).exit_code == 0
    assert [part.data for name, part in engine.last.parts if name == "image"] == [png(4, 4), png(5, 5)]
    assert engine.last.fields["prompt"] == "a cat"
    assert [(tmp_path / name).read_bytes() for name in ("output.png", "output2.png")] == [b"old", png()]


def test_command_attaches_inside_json_and_prints_streamed_text(engine, endpoint, invoke, tmp_path):
    (tmp_path / "a.png").write_bytes(png(4, 4))
    (tmp_path / "a.wav").write_bytes(SOUND)
    events = [f"data: {json.dumps({'choices': [{'delta': {'content': word}}]})}\n\n" for word in ("A ", "cat.")]
    engine.reply(CHAT, StreamingResponse(iter([*events, "data: [DONE]\n\n"]), media_type="text/event-stream"))
    parts = [{"text": "@ana"}, {"image_url": {"url": "@a.png"}}, {"input_audio": {"data": "@a.wav"}}]
    done = invoke(
        endpoint, CHAT, "--mode", "stream", "--body", "-", input=json.dumps({"messages": [{"content": parts}]})
    )
    assert done.stdout == "A cat.\n"
    assert engine.last.fields["messages"][0]["content"] == [
        {"text": "@ana"},
        {"image_url": {"url": data_url(png(4, 4))}},
        {"input_audio": {"data": b64(SOUND)}},
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("source", ["input=@text", "--body=@body", "--body=-"])
def test_command_reads_files_as_windows_saves_them_or_names_the_cause(
    engine, client, invoke, tmp_path, source, encoding
):
    body = '{"input": "grün\\nblau"}\r\n'.encode(encoding)
    (tmp_path / "body").write_bytes(body)
    (tmp_path / "text").write_bytes("grün\r\nblau\r\n".encode(encoding))
    done = invoke(client.url, SPEECH, source, input=body)
    if encoding == "cp1252":
        assert "cannot be decoded as UTF-8 or UTF-16" in str(done.exception)
        assert not engine.seen
    else:
        assert engine.last.fields["input"] == "grün\nblau"


def test_command_saves_what_a_batch_made_and_fails_for_the_rest(engine, invoke, tmp_path):
    results = [{"index": 0, "audio_data": b64(SOUND)}, {"index": 1, "status": "error", "error": "too long"}]
    engine.reply("/invocations", JSONResponse({"results": results}))
    assert str(invoke(engine.url, f"{SPEECH}/batch", "items:=[]").exception) == "Item 1 failed: too long"
    assert (tmp_path / "output.wav").read_bytes() == SOUND


@pytest.mark.parametrize(
    ("attributes", "truncated"), [("ignored=a;truncated=true", True), ("ignored=truncated", False)]
)
def test_command_says_that_speech_is_truncated(engine, invoke, attributes, truncated):
    engine.reply("/invocations", Response(SOUND, headers={ATTRIBUTES: attributes}, media_type="audio/wav"))
    done = invoke(engine.url, SPEECH, "input=Hi")
    assert (done.exit_code, "max_new_tokens" in done.stderr) == (0, truncated)


def test_command_prints_plain_json_and_sends_the_api_key(start, invoke):
    done = invoke(start(SM_VLLM_API_KEY="k").url, "/v1/models", "--api-key", "k")
    assert json.loads(done.stdout)["data"][0]["id"] == "base"


def test_command_refuses_bad_input_before_calling(engine, invoke):
    for arguments, message in [
        (["input=Hi"], "route comes before"),
        ([SPEECH, "hello"], "not a field"),
        ([SPEECH, "seed:=x"], "seed is not valid JSON"),
        ([SPEECH, "ref_audio=@missing.wav"], "Could not read missing.wav"),
        ([SPEECH, "--body", "[{}]"], "needs --mode bidi"),
        ([SPEECH, "--out", "missing/a.wav"], "cannot be written"),
        ([SPEECH, "--out", "a" * 300], "cannot be written"),
        ([SPEECH, "--api-key", "é"], "API key"),
        ([SPEECH, "--attributes", "adapter=é"], "printable ASCII"),
        ([SPEECH, "--timeout", "0"], "positive number"),
        ([SOCKET, "--attributes", "adapter=ink"], "no custom attributes"),
        ([SOCKET, "voice=ana"], "field `input`"),
    ]:
        assert message in str(invoke(engine.url, *arguments).exception)
    assert "neither" in str(invoke("localhost:8080", SPEECH).exception)
    host, _, port = engine.url.rpartition(":")
    assert "not a container's URL" in str(invoke(f"{host}:{int(port) + 2**16}", SPEECH).exception)
    assert engine.seen == []


def test_async_request_is_not_sent_when_s3_cannot_be_called(engine, endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "127.0.0.1:1")
    with pytest.raises(OmniError, match="AWS configuration"):
        aws.Client(endpoint).invoke_async(SPEECH, {"input": "Hi"})
    aws.Client(endpoint).invoke(SPEECH, {"input": "last"})
    assert [seen.fields["input"] for seen in engine.seen] == ["last"]


def test_only_an_endpoint_needs_boto3():
    code = "import sys; sys.modules['boto3'] = None; from omni_sm_serve.aws import Client as C; C('http://a'); C('a')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert re.search(r'OmniError: Calling AWS needs boto3.* pip install .*"boto3>=', done.stderr)


@pytest.mark.parametrize(
    ("region", "variables", "expected"),
    [
        ("us-west-2", {}, "runtime.sagemaker.us-west-2.amazonaws.com:8443"),
        ("cn-north-1", {}, "runtime.sagemaker.cn-north-1.amazonaws.com.cn:8443"),
        ("us-west-2", {"AWS_USE_FIPS_ENDPOINT": "true"}, "runtime-fips.sagemaker.us-west-2.amazonaws.com:8443"),
        ("us-west-2", {"AWS_ENDPOINT_URL": "https://localhost"}, "localhost:8443"),
        ("us-west-2", {"AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": "https://localhost:9"}, "localhost:9"),
        ("us-west-2", {"AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME_HTTP2": "https://localhost"}, "localhost"),
    ],
)
def test_bidirectional_stream_goes_to_botocores_host(s3, monkeypatch, region, variables, expected):
    skip_without(features.BIDIRECTIONAL)
    from omni_sm_serve.aws.runtime import bidirectional
    from omni_sm_serve.aws.runtime.endpoint import Endpoint

    def connect_nowhere(config):
        raise LookupError(config.endpoint_uri)

    monkeypatch.setattr(bidirectional, "AsyncSageMakerRuntimeHTTP2Client", connect_nowhere)
    for name in [name for name in os.environ if name.startswith("AWS_ENDPOINT_URL")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    endpoint = Endpoint("any", boto3.Session(region_name=region), 5, None)
    with pytest.raises(LookupError) as caught, endpoint.connect("/v1/realtime"):
        pass
    assert caught.value.args == (f"https://{expected}",)


def test_old_sdk_refuses_only_the_features_that_it_lacks(engine, endpoint, monkeypatch):
    versions = {"botocore": "1.40.61", "aws-sdk-sagemaker-runtime-http2": "0.9.0"}
    monkeypatch.setattr(features, "_installed", versions.get)
    caller, body = aws.Client(endpoint), {"input": "Hi"}
    with pytest.raises(OmniError, match=r'1\.40\.61 is installed.*"boto3>=1\.43\.29".*--s3-input'):
        caller.invoke_async(SPEECH, body)
    with pytest.raises(OmniError, match=r"0\.9\.0 is installed.*>=0\.12|Python 3\.12"):
        caller.converse("/v1/audio/speech/stream", body)
    assert engine.seen == []
    assert caller.invoke_async(SPEECH, body, s3_input=f"s3://{BUCKET}/old").media == caller.invoke(SPEECH, body).media
