"""Replies in each of the engine's shapes become playable files and text."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_sm_serve.aws.runtime.reply_parser import ReplyParser, read_reply
from omni_sm_serve.errors import InvocationError
from tests.support.media import b64, data_url, png, sound_of, wav

SOUND, IMAGE = wav(0.01), png(2, 2)
SAMPLES = SOUND[44:]
OPEN_HEADER = SOUND[:4] + b"\xff" * 4 + SOUND[8:40] + b"\xff" * 4
SSE = "text/event-stream"


def sse(*events, end="\n", last=b"data: [DONE]\n\n"):
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}{end}{end}" for event in events).encode() + last


def delta(content, modality):
    return {"modality": modality, "choices": [{"delta": {"content": content}}]}


def files(result):
    return [item.data for item in result.media]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 1200)), st.sampled_from(["\n", "\r\n"]))
def test_stream_is_the_same_however_it_is_cut(cuts, end):
    events = [delta("Grüße, ", "text"), delta(b64(SOUND), "audio"), delta("世界\u2028", "text")]
    body = sse(*events, end=end, last=b": a comment\n\ndata: [DONE]\n\n")
    edges = [0, *sorted(cuts), len(body)]
    result = read_reply(SSE, [body[a:b] for a, b in itertools.pairwise(edges)], None)
    assert (result.text, files(result)) == ("Grüße, 世界\u2028", [SOUND])


@pytest.mark.parametrize(
    ("content_type", "body", "asked"),
    [
        ("audio/wav", SOUND, None),
        ("audio/wav", OPEN_HEADER + SAMPLES, None),
        ("audio/pcm; rate=24000", SAMPLES, None),
        (
            "",
            sse(
                *(
                    {"type": "speech.audio.delta", "audio": b64(p), "response_format": "wav"}
                    for p in (OPEN_HEADER, SAMPLES)
                )
            ),
            None,
        ),
        ("", json.dumps({"choices": [{"message": {"audio": {"data": b64(SOUND)}}}]}).encode(), None),
    ],
    ids=["whole", "no-sizes", "pcm", "events", "chat"],
)
def test_speech_becomes_the_same_wav(content_type, body, asked):
    assert files(read_reply(content_type, [bytes([byte]) for byte in body], asked)) == [SOUND]


@pytest.mark.parametrize(("content_type", "asked"), [("audio/pcm", None), ("binary/octet-stream", "pcm")])
def test_samples_of_unknown_rate_get_no_header(content_type, asked):
    (sound,) = read_reply(content_type, [SAMPLES], asked).media
    assert (sound.suffix, sound.data) == (".pcm", SAMPLES)


def test_whole_wavs_in_a_stream_are_joined():
    (joined,) = files(read_reply(SSE, [sse(*[delta(b64(SOUND), "audio")] * 2)], None))
    assert sound_of(joined)[1].tobytes() == SAMPLES * 2


def test_socket_pcm_gets_the_announced_rate_and_compressed_sentences_stay_apart():
    assembly = ReplyParser()
    for form, piece in [("pcm", b"\xff\xfb"), ("pcm", b"\x01\x00"), ("flac", b"fLaC1"), ("flac", b"fLaC2")]:
        assembly.add_event(json.dumps({"type": "audio.start", "format": form, "sample_rate": 16000}))
        assembly.add_piece(piece)
    plain, *compressed = files(assembly.result())
    rate, samples = sound_of(plain)
    assert (rate, samples.tobytes(), compressed) == (16000, b"\xff\xfb\x01\x00", [b"fLaC1", b"fLaC2"])


def heard(*sentences):
    """Returns the media of a socket's sentences, each the fields of its audio.start and then its frames."""
    parser = ReplyParser()
    for start, *frames in sentences:
        parser.add_event(json.dumps({"type": "audio.start", **start}))
        for frame in frames:
            parser.add_piece(frame)
        parser.add_event('{"type": "audio.done"}')
    return parser.result().media


@pytest.mark.parametrize(("form", "kind"), [("ulaw", "audio/pcmu"), ("alaw", "audio/pcma")])
def test_telephone_sentences_are_joined_past_a_silent_one(form, kind):
    start = {"format": form, "sample_rate": 8000, "channels": 1}
    (sound,) = heard([{"format": form}], [start, b"\xff\xfb", b"a"], [{"format": form}], [start, b"b"])
    assert (sound.content_type, sound.data) == (kind, b"\xff\xfbab")


def test_samples_keep_their_channels_and_another_rate_begins_another_file():
    starts = [{"format": "pcm", "sample_rate": rate, "channels": 2} for rate in (8000, 8000, 16000)]
    sounds = [sound_of(sound.data) for sound in heard(*([start, bytes(8)] for start in starts))]
    assert [(rate, samples.shape) for rate, samples in sounds] == [(8000, (4, 2)), (16000, (2, 2))]


def test_file_may_come_in_several_frames():
    in_frames = [{"format": "wav", "sample_rate": 24000}, SOUND[:101], SOUND[101:]]
    joined, flac = heard(in_frames, in_frames, [{"format": "flac"}, b"fLaC", b"rest"])
    assert (sound_of(joined.data)[1].tobytes(), flac.data) == (SAMPLES * 2, b"fLaCrest")


@pytest.mark.parametrize("truncated", [True, False])
def test_event_or_item_says_that_speech_is_truncated(truncated):
    for body in (
        sse({"type": "speech.audio.done", "truncated": truncated}),
        sse({"type": "audio.done", "truncated": truncated}, {"type": "audio.done"}),
        json.dumps({"results": [{"truncated": truncated}, {}]}).encode(),
    ):
        assert read_reply("", [body], None).truncated is truncated


def test_each_image_is_saved(tmp_path):
    other = png(2, 2, seed=1)
    reply = {"data": [{"b64_json": b64(IMAGE)}, {"b64_json": b64(other), "url": None}]}
    saved = read_reply("application/json", [json.dumps(reply).encode()], None).save(tmp_path / "cat")
    assert {file.name: file.read_bytes() for file in saved} == {"cat-0.png": IMAGE, "cat-1.png": other}


def test_chat_with_an_image():
    content = [{"type": "text", "text": "Here."}, {"type": "image_url", "image_url": {"url": data_url(IMAGE)}}]
    result = read_reply(
        "application/json", [json.dumps({"choices": [{"message": {"content": content}}]}).encode()], None
    )
    assert (result.text, files(result)) == ("Here.", [IMAGE])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (sse({"type": "speech.audio.error", "error": {"message": "out of memory"}}), "out of memory"),
        (sse({"error": {"message": "bad prompt"}}), "bad prompt"),
        (sse(delta("a", "text"))[:-1], "middle of an event"),
        (sse(delta("a", "text"))[:-5], "middle of an event"),
        (sse(delta("*", "audio")), "not base64"),
        (sse(delta(b64(SOUND), "audio"), last=b""), "before its last event"),
        (sse({"type": "response.output_text.done"}, {"type": "response.failed"}, last=b""), "before its last event"),
        (b"", "before its last event"),
    ],
)
def test_broken_stream_is_never_a_result(body, message):
    with pytest.raises(InvocationError, match=message):
        read_reply(SSE, [body], None)


@pytest.mark.parametrize("last", ["speech.audio.done", "response.completed", "response.incomplete", "message_stop"])
def test_stream_may_end_with_an_event_of_its_own(last):
    assert read_reply(SSE, [sse(delta("a", "text"), {"type": last}, last=b"")], None).text == "a"


def test_error_with_status_200_is_never_a_result():
    with pytest.raises(InvocationError, match="no memory"):
        read_reply("application/json", [b'{"error": {"message": "no memory"}}'], None)
    assert read_reply("application/json", [b'{"id": "job", "error": null}'], None).documents[0]["id"] == "job"
