"""The operator's hooks, on every way in and out."""

import base64
import json
import textwrap
from pathlib import Path

import pytest
from starlette.responses import JSONResponse, Response

from omni_sm_serve import aws
from omni_sm_serve.errors import SettingsError
from tests.support.fake_engine import AUTOREGRESSIVE
from tests.support.media import b64, data_url, pixels, png
from tests.support.sagemaker import BUCKET
from tests.support.servers import ATTRIBUTES, closing_of, error_of, wait_until
from tests.support.speech import CHAPTER, SPEAKER, SPEECH, say, send, speak
from tests.support.stateful_engine import JOBS, VideoEngine

IMAGES, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
EXAMPLES = Path(__file__).parents[2] / "examples/hooks"
MARKING = """
    def after(media, request):
        return media.data + f"<{request.tenant}>".encode()
"""


@pytest.fixture
def hooks(model_dir):
    def hooks(source):
        (model_dir / "hooks.py").write_text("from omni_sm_serve.hooks import Refusal\n" + textwrap.dedent(source))
        return "hooks.py"

    return hooks


def test_before_changes_a_request_which_is_then_checked_like_any_other(start, engine, hooks):
    source = """
        import threading
        def before(request):
            assert threading.current_thread().name == "omni-sm-hooks"
            request.fields["prompt"] += f" for {request.tenant} on {request.route}"
            request.fields["num_inference_steps"] = request.fields.pop("ours", 2)
            request.fields["lora"] = "ink"
    """
    client = start(OMNI_SM_HOOKS=hooks(source), SM_VLLM_ENABLE_LORA="true")
    client.invoke(IMAGES, {"inputs": "a fox"}, attributes="tenant=a")
    assert (engine.last.fields["prompt"], engine.last.lora["name"]) == (f"a fox for a on {IMAGES}", "ink")
    assert "OMNI_SM_MAX_STEPS" in error_of(client.invoke(IMAGES, {"prompt": "a", "ours": 10**6}), 400)


def test_prompt_filter_sees_every_way_in(start, engine):
    client, bad = start(OMNI_SM_HOOKS=str(EXAMPLES / "prompt_filter.py")), "some \uff27ore"
    replies = [
        client.invoke(IMAGES, {"inputs": bad}),
        client.invoke(EDITS, data={"prompt": bad}, files={"image": png()}),
        client.post("/invocations", json={"messages": [{"role": "user", "content": [{"type": "text", "text": bad}]}]}),
        client.invoke(JOBS, {"prompt": bad}),
        client.invoke(f"{SPEECH}/batch", {"items": [{"input": bad}]}),
    ]
    assert all("content policy" in error_of(reply, 400) for reply in replies)
    record = client.post("/invocations", json={"prompt": bad}, headers={"content-type": "application/jsonlines"})
    assert "content policy" in record.json()["error"]["message"]
    with client.socket(f"{SPEECH}/stream") as websocket:
        assert "content policy" in str(say(websocket, {}, bad)[0])
    assert not engine.seen
    with client.socket("/v1/realtime/video") as websocket:
        websocket.send(json.dumps({"type": "session.start", "prompt": bad}))
        assert "content policy" in closing_of(websocket)[2]
    assert not any(isinstance(frame, str) for frame in engine.frames)
    assert client.invoke(IMAGES, {"prompt": "a fox", "negative_prompt": "gore"}).status_code == 200


def test_watermark_is_on_every_image_that_goes_out(start, engine, bucket):
    plain = png(128, 128)
    for route in (IMAGES, EDITS):
        engine.reply(route, JSONResponse({"data": [{"b64_json": b64(plain)}] * 2}))
    engine.reply(CHAT, JSONResponse({"choices": [{"message": {"content": [{"image_url": {"url": data_url(plain)}}]}}]}))
    client = start(OMNI_SM_HOOKS=str(EXAMPLES / "watermark.py"), OMNI_SM_S3_PREFIXES=f"s3://{BUCKET}/marked")
    caller = aws.Client(client.url)
    results = [
        caller.invoke(IMAGES, {"prompt": "a"}),
        caller.invoke(EDITS, {"prompt": "a", "image": plain}),
        caller.invoke(IMAGES, {"prompt": "a", "stream": True}),
        caller.invoke_stream(CHAT, {"messages": [{"role": "user", "content": "a"}]}),
    ]
    caller.invoke(IMAGES, {"prompt": "a"}, attributes=f"output=s3://{BUCKET}/marked/a.png")
    record = client.post("/invocations", json={"prompt": "a"}, headers={"content-type": "application/jsonlines"})
    images = [item.data for result in results for item in result.media]
    images += [bucket.get_object(Bucket=BUCKET, Key="marked/a-1.png")["Body"].read()]
    images += [base64.b64decode(record.json()["body"]["data"][0]["b64_json"])]
    assert (len(images), len(set(images))) == (9, 1)
    changed = (pixels(b64(images[0])) != pixels(b64(plain))).any(2)
    assert (changed[:100].any(), changed[100:].any()) == (False, True)
    engine.reply(IMAGES, Response(b"PK", media_type="application/zip"))
    assert "zip" in error_of(client.invoke(IMAGES, {"prompt": "a"}), 400)


def test_after_sees_speech_whole_from_requests_batches_and_sockets(start, engine, hooks):
    engine.profile, engine.handlers[SPEECH] = SPEAKER, speak
    client = start(OMNI_SM_HOOKS=hooks(MARKING))
    caller = aws.Client(client.url, tenant="a")
    sounds = [client.invoke(SPEECH, {"input": text}, attributes="tenant=a").content for text in ("Hi.", CHAPTER)]
    sounds += [client.post(f"{SPEECH}?tenant=a", json={"input": "Hi.", "response_format": "pcm"}).content]
    batch = caller.send(aws.Request(f"{SPEECH}/batch", b'{"items": [{"input": "Hi."}]}'))
    sounds += [base64.b64decode(json.loads(batch.body)["results"][0]["audio_data"])]
    with client.socket(f"{SPEECH}/stream?tenant=a") as websocket:
        sounds += [say(websocket, {}, "Hi.")[1]]
    assert [(sound.count(b"<a>"), sound[-3:]) for sound in sounds] == [(1, b"<a>")] * 5


def test_after_sees_a_models_text_and_a_jobs_video(start, instance, engine, hooks):
    engine.profile = AUTOREGRESSIVE
    engine.reply(CHAT, JSONResponse({"choices": [{"message": {"role": "assistant", "content": "Grüß"}}]}))
    assert aws.Client(start(OMNI_SM_HOOKS=hooks(MARKING)).url).invoke(CHAT, {"messages": []}).text == "Grüß<None>"
    filming = aws.Client(instance(VideoEngine, "", OMNI_SM_HOOKS=hooks(MARKING)).url)
    assert filming.submit(JOBS, {"prompt": "a fox"}).result().media[0].data == b"a fox<None>"
    refusing = instance(VideoEngine, "", OMNI_SM_HOOKS=str(EXAMPLES / "watermark.py"))
    job = f"{JOBS}/{refusing.invoke(JOBS, {'prompt': 'a fox'}).json()['id']}"
    wait_until(lambda: refusing.get(job).json()["status"] == "failed")
    assert "only images" in error_of(refusing.get(f"{job}/content"), 422)


def test_text_that_after_has_changed_does_not_go_out_token_by_token(start, engine, hooks):
    choice = {"message": {"content": "secret"}, "logprobs": {"content": [{"token": "secret"}]}, "token_ids": [7]}
    engine.profile = AUTOREGRESSIVE
    engine.reply(CHAT, JSONResponse({"choices": [choice]}))
    reply = start(OMNI_SM_HOOKS=hooks("def after(media, request): return '***'")).invoke(CHAT, {"messages": []})
    assert reply.json()["choices"] == [{"message": {"content": "***"}, "logprobs": None, "token_ids": None}]


def test_hooks_learn_the_adapter(start, hooks):
    source = """
        def before(request):
            if request.adapter:
                raise Refusal(f"before {request.adapter}")
        def after(media, request):
            raise Refusal(f"after {request.adapter}")
    """
    client = start(OMNI_SM_HOOKS=hooks(source), SM_VLLM_ENABLE_LORA="true")
    assert error_of(client.invoke(IMAGES, {"prompt": "a"}, attributes="adapter=ink"), 400) == "before ink"
    assert error_of(client.invoke(IMAGES, {"prompt": "a", "lora": "ink"}), 400) == "after ink"


@pytest.mark.parametrize("allowed", [False, True])
def test_stream_that_after_cannot_see_is_refused_unless_the_file_allows_it(start, engine, hooks, allowed):
    engine.profile, engine.handlers[SPEECH] = SPEAKER, speak
    client = start(OMNI_SM_HOOKS=hooks(f"{MARKING}\n    ALLOW_UNCHECKED_STREAMS = {allowed}"))
    for text in ("Hi.", CHAPTER):
        reply = client.invoke(SPEECH, {"input": text, "stream_format": "sse"})
        assert "speech.audio.done" in reply.text if allowed else "ALLOW_UNCHECKED_STREAMS" in error_of(reply, 400)
    unasked = client.post(SPEECH, json={"input": "Hi.", "response_format": "pcm"}, headers={ATTRIBUTES: "stream=true"})
    assert unasked.content.endswith(b"<None>")
    engine.seen.clear()
    with client.socket(f"{SPEECH}/stream") as speech, client.socket("/v1/realtime") as other:
        if allowed:
            other.send("echo")
            assert (other.recv(10), bool(say(speech, {"stream_audio": True}, "Hi.")[1])) == ("echo", True)
        else:
            send(speech, {"stream_audio": True})
            assert (closing_of(speech)[1], closing_of(other)[1], engine.seen) == (1008, 1008, [])


@pytest.mark.parametrize(
    "source",
    [
        "def before(request): raise KeyError('SECRET')",
        "def before(request): return False",
        "def after(media, request): raise SystemExit('SECRET')",
        "def after(media, request): return False",
        "def after(media, request): return b'not a PNG'",
    ],
)
def test_hook_that_fails_lets_nothing_out(start, engine, hooks, source):
    engine.reply(IMAGES, JSONResponse({"data": [{"b64_json": b64(png())}]}))
    message = error_of(start(OMNI_SM_HOOKS=hooks(source)).invoke(IMAGES, {"prompt": "a"}), 500)
    assert ("OMNI_SM_HOOKS" in message, "SECRET" in message) == (True, False)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("def befor(request): pass", "neither before nor after"),
        ("async def after(media, request): pass", "plain `def after"),
        ("def after(media): pass", "plain `def after"),
        ("import no_such_module", "no_such_module"),
        ("def before(:", "SyntaxError"),
    ],
)
def test_file_that_would_check_nothing_stops_start_up(start, hooks, source, fault):
    with pytest.raises(SettingsError, match=fault):
        start(OMNI_SM_HOOKS=hooks(source))
