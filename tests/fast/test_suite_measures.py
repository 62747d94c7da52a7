"""What is read out of a reply, and the figures made of it."""

import io
import json
import zipfile

import pytest

from omni_sm_serve.aws import Reply
from omni_sm_serve.errors import OmniError
from omni_sm_serve.suite import metrics
from omni_sm_serve.suite.metrics import Timing
from omni_sm_serve.suite.replies import await_token, verify_reply
from tests.support.media import b64, data_url, png, wav

SPEECH, IMAGES, CHAT = "/v1/audio/speech", "/v1/images/generations", "/v1/chat/completions"
ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
WORDS = {"choices": [{"delta": {"content": "three words here"}}], "modality": "text"}


def as_json(document):
    return Reply("application/json", json.dumps(document).encode())


def events(*documents, end=b"data: [DONE]\n\n"):
    return Reply("text/event-stream", b"".join(f"data: {json.dumps(item)}\n\n".encode() for item in documents) + end)


def zipped(*files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for index, data in enumerate(files):
            archive.writestr(f"{index}.png", data)
    return Reply("application/zip", buffer.getvalue())


def speech_event(data):
    return {"type": "speech.audio.delta", "audio": b64(data), "response_format": "wav"}


@pytest.mark.parametrize(
    ("route", "reply", "expected"),
    [
        (SPEECH, Reply("audio/wav", wav(0.5, 8000)), ["0.50 s at 8000 Hz"]),
        (SPEECH, events(speech_event(wav(0.25)), {"type": "speech.audio.done"}, end=b""), ["0.25 s at 24000 Hz"]),
        (IMAGES, as_json({"data": [{"b64_json": b64(png(n, 4))} for n in (2, 3)]}), ["2x4 PNG", "3x4 PNG"]),
        (IMAGES, zipped(png(2, 4), png(3, 4)), ["2x4 PNG", "3x4 PNG"]),
        (
            CHAT,
            as_json({"choices": [{"message": {"content": [{"image_url": {"url": data_url(png(2, 4))}}]}}]}),
            ["2x4 PNG"],
        ),
        (CHAT, as_json({"choices": [{"message": {"content": "text alone"}}]}), []),
    ],
)
def test_media_is_found_and_decoded(route, reply, expected):
    assert [item.description for item in verify_reply(route, reply).media] == expected


@pytest.mark.parametrize(
    ("route", "reply", "expected"),
    [
        (SPEECH, Reply("audio/wav", b"x" * 5000), "no known format"),
        (SPEECH, Reply("audio/wav", wav(0)), "does not decode"),
        (SPEECH, Reply("audio/wav", png()), "holds no audio"),
        (SPEECH, events(speech_event(wav(0.25)), end=b""), "ended before its last event"),
        (IMAGES, as_json({"data": [{"b64_json": b64(data)} for data in (png(), png()[:5000])]}), "does not decode"),
        (IMAGES, as_json({"data": [{"b64_json": "?"}]}), "not base64"),
        (IMAGES, as_json({"data": []}), "holds no image"),
        (IMAGES, Reply("application/zip", b"not a zip"), "not well-formed"),
        (CHAT, as_json(None), "is empty"),
        (CHAT, as_json([1]), "not well-formed"),
        (CHAT, as_json({"error": {"message": "no memory"}}), "no memory"),
        (CHAT, events(WORDS, {"error": {"message": "no memory"}}), "no memory"),
        (CHAT, events(WORDS, end=b""), "ended before its last event"),
        (CHAT, events(), "is empty"),
    ],
)
def test_reply_with_status_200_can_still_fail(route, reply, expected):
    with pytest.raises(OmniError, match=expected):
        verify_reply(route, reply)


@pytest.mark.parametrize(
    ("more", "tokens"),
    [
        ([{"choices": [], "usage": {"completion_tokens": 31}}], 31),
        ([WORDS | {"metrics": {"num_tokens_out": 17}}, {"modality": "audio", "metrics": {"num_tokens_out": 900}}], 17),
        ([WORDS, WORDS], None),
    ],
)
def test_tokens_are_the_engines_count_of_text_and_never_the_number_of_events(more, tokens):
    assert verify_reply(CHAT, events(ROLE, WORDS, *more)).tokens == tokens


def test_first_token_is_the_first_content_and_not_the_role():
    role, words = (events(event, end=b"").body for event in (ROLE, WORDS))
    chunks = iter([role, words[:20], words[20:], b"later"])
    assert await_token(chunks)
    assert list(chunks) == [b"later"]
    assert not await_token([events(ROLE).body])


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (metrics.REQUESTS, 2 / 4),
        (metrics.IMAGES, 6 / 4),
        (metrics.VIDEOS, 1 / 4),
        (metrics.AUDIO, 10 / 4),
        (metrics.TOKENS, 120 / 4),
        (metrics.LATENCY, 2950),
        (metrics.FIRST_TOKEN, 975),
    ],
)
def test_figures_of_two_overlapping_requests(metric, expected):
    samples = [
        Timing(11, 14, first_token=12, tokens=100, images=2, videos=1, audio_seconds=7),
        Timing(10, 12, first_token=10.5, tokens=20, images=4, audio_seconds=3),
    ]
    assert metric.measure(samples) == pytest.approx(expected)


def test_figure_that_one_reply_lacks_is_not_measured():
    assert metrics.TOKENS.measure([Timing(0, 1, tokens=5), Timing(0, 1)]) is None
    assert metrics.REQUESTS.measure([]) is None


@pytest.mark.parametrize(
    ("measured", "floor", "ceiling"), [(1, False, True), (2, True, True), (3, True, False), (None, False, False)]
)
def test_thresholds(measured, floor, ceiling):
    thresholds = {"min_rps": 2, "max_p95_e2e_ms": 2}
    assert metrics.REQUESTS.check(measured, thresholds).passed is floor
    assert metrics.LATENCY.check(measured, thresholds).passed is ceiling
    assert metrics.IMAGES.check(measured, thresholds).passed is None
