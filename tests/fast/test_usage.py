"""What the log line and the reply say that a request has used."""

import io
import json
import zipfile
from dataclasses import replace

import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from omni_sm_serve import aws
from omni_sm_serve.engine_info import Abilities, EngineFacts
from omni_sm_serve.gateway.usage.clock import EngineClock
from omni_sm_serve.gateway.usage.counts import Usage
from tests.support.fake_engine import AUTOREGRESSIVE, DIFFUSION
from tests.support.media import b64, data_url, mp4, png, recording, wav
from tests.support.servers import ATTRIBUTES, request_lines
from tests.support.speech import CHAPTER, SPEAKER, SPEECH, say, speak
from tests.support.stateful_engine import JOBS, VideoEngine, refusal

IMAGES, CHAT = "/v1/images/generations", "/v1/chat/completions"
TOKENS = {"prompt_tokens": 7, "completion_tokens": 3}
PICTURE = {"content": [{"image_url": {"url": data_url(png(8, 4))}}]}


def zipped(*files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for number, data in enumerate(files):
            archive.writestr(f"{number}.png", data)
    return Response(buffer.getvalue(), media_type="application/zip")


def event_stream(*events):
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return StreamingResponse([text[at : at + 37] for at in range(0, len(text), 37)], media_type="text/event-stream")


@pytest.mark.parametrize(
    ("route", "body", "reply", "usage"),
    [
        (
            IMAGES,
            {"num_inference_steps": 4},
            JSONResponse({"data": [{"b64_json": b64(png(8, 4))}] * 2}),
            {"images": 2, "pixels": 64, "steps": 4},
        ),
        (IMAGES, {"n": 3, "size": "32x16"}, JSONResponse({"data": []}), {"images": 3, "pixels": 1536}),
        (IMAGES, {"response_format": "file"}, zipped(png(8, 4), png(8, 4)), {"images": 2, "pixels": 64}),
        (CHAT, {"messages": []}, JSONResponse({"choices": [{"message": PICTURE}]}), {"images": 1, "pixels": 32}),
        (f"{JOBS}/sync", {}, Response(mp4(5), media_type="video/mp4"), {"frames": 5, "pixels": 5 * 48 * 32}),
        (
            SPEECH,
            {"input": "Größe"},
            Response(wav(1.5), media_type="audio/wav"),
            {"characters": 5, "audio_seconds": 1.5},
        ),
        ("/v1/audio/generate", {}, Response(recording("flac", "flac"), media_type="audio/flac"), {"audio_seconds": 2}),
        ("/v1/completions", {}, JSONResponse({"usage": TOKENS}), {"input_tokens": 7, "output_tokens": 3}),
    ],
)
def test_whole_reply(start, engine, logged, route, body, reply, usage):
    engine.profile = replace(DIFFUSION, abilities=Abilities(size_multiple=16))
    engine.reply(route, reply)
    result = aws.Client(start().url, tenant="a").send(aws.Request(route, json.dumps(body).encode()))
    [line] = request_lines(logged, 1)
    assert (line["tenant"], line["usage"]) == ("a", usage)
    stated = dict(pair.split("=") for pair in result.custom_attributes.split(";"))
    assert stated["id"] == line["id"]
    assert {name: float(count) for name, count in (it.split(":") for it in stated["usage"].split("+"))} == usage


def test_refused_request_has_used_nothing_and_its_id_stays_one_attribute(client, engine, logged):
    engine.reply(SPEECH, refusal(400, "No."))
    reply = client.invoke(SPEECH, {"input": "Hi."}, headers={"X-Request-Id": "a;usage=images:9"})
    assert (reply.headers[ATTRIBUTES], request_lines(logged, 1)[0]["usage"]) == ("id=a%3Busage%3Dimages%3A9", {})


@pytest.mark.parametrize("how", [{}, {"stream_format": "sse"}, {"response_format": "ulaw", "stream_format": "audio"}])
@pytest.mark.parametrize("text", ["Hi.", CHAPTER])
def test_speech_counts_the_same_however_it_is_made(start, engine, logged, how, text):
    engine.profile, engine.handlers[SPEECH] = SPEAKER, speak
    assert start().invoke(SPEECH, {"input": text, **how}).status_code == 200
    [line], pieces = request_lines(logged, 1), len(engine.seen)
    expected = {
        "characters": pytest.approx(len(text), abs=pieces - 1),
        "audio_seconds": pieces / 2,
        "output_tokens": 5 * pieces,
    }
    assert line["usage"] == expected
    assert 0 < line["engine_share_ms"] <= line["total_ms"]


def test_socket_and_batch_sum_their_sentences(start, engine, logged):
    engine.profile, engine.handlers[SPEECH] = SPEAKER, speak
    client = start()
    with client.socket(f"{SPEECH}/stream?tenant=a") as websocket:
        say(websocket, {}, "One.")
        say(websocket, "Two.")
    batch = aws.Client(client.url).invoke(f"{SPEECH}/batch", {"items": [{"input": "One."}, {"input": "Two."}]})
    usage = {"characters": 8, "audio_seconds": 1, "output_tokens": 10}
    assert [line["usage"] for line in request_lines(logged, 2)] == [usage, batch.usage] == [usage, usage]


@pytest.mark.parametrize("asks", [False, True])
def test_tenants_streamed_chat_is_counted_and_gets_only_the_events_that_it_asked_for(start, engine, logged, asks):
    spoken = {"modality": "audio", "choices": [{"delta": {"content": b64(wav(0.25))}}]}
    events = [{"choices": [{"delta": {"content": "Hi"}}]}, spoken, {"choices": [], "usage": TOKENS}]
    engine.profile = AUTOREGRESSIVE
    engine.reply(CHAT, event_stream(*events))
    body = {"messages": [], "stream": True} | ({"stream_options": {"include_usage": True}} if asks else {})
    *got, done = start().invoke(CHAT, body, attributes="tenant=a").text.split("\n\n")[:-1]
    assert engine.last.fields["stream_options"] == {"include_usage": True}
    assert ([json.loads(event[6:]) for event in got], done) == (events[: 2 + asks], "data: [DONE]")
    assert request_lines(logged, 1)[0]["usage"] == {"input_tokens": 7, "output_tokens": 3, "audio_seconds": 0.25}


@pytest.mark.parametrize("tenant", ["a", None])
def test_job_is_counted_once(instance, logged, tenant):
    class Filming(VideoEngine):
        async def _render(self, request, seen):
            return Response(mp4(5)) if seen.path.endswith("/content") else await super()._render(request, seen)

    body = {"prompt": "a", "size": "48x32", "num_frames": 5, "num_inference_steps": 2}
    aws.Client(instance(Filming, "").url, tenant=tenant).submit(JOBS, body).result()
    lines = request_lines(logged, 3) + request_lines(logged, bool(tenant), "video job")
    assert [line["usage"] for line in lines if line["usage"]] == [{"frames": 5, "pixels": 7680, "steps": 2}]


@pytest.mark.parametrize(
    ("profile", "shares"),
    [
        (DIFFUSION, [6, 0, 2]),
        (replace(DIFFUSION, batch_size=8), [3, 3, 2]),
        (AUTOREGRESSIVE, [2, 2, 4]),
    ],
)
def test_shares_add_up_to_the_busy_time_and_waiting_in_the_engine_is_free(profile, shares):
    now, usages = [100], [Usage() for _ in range(3)]
    clock = EngineClock(EngineFacts(profile), lambda: now[0])
    stops = [clock.start(usage, key) for usage, key in zip(usages, "aab", strict=True)]
    for stop, now[0] in zip([*stops, stops[0]], (106, 106, 108, 200), strict=True):
        stop()
    assert [usage.engine_seconds for usage in usages] == shares
