"""The speech socket, which the gateway serves by calls to the engine's HTTP route."""

import asyncio
import base64
import json
import re
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import JSONResponse, Response, StreamingResponse

from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.gateway.speech import splitting
from omni_sm_serve.gateway.speech.sentences import SentenceBuffer
from omni_sm_serve.gateway.websocket import speech
from omni_sm_serve.protocol import limits
from tests.support.media import b64
from tests.support.servers import closing_of, wait_until
from tests.support.speech import (
    CHAPTER,
    RATE,
    SPEAKER,
    SPEECH,
    as_wav,
    decoded,
    event,
    pitch_of,
    read_until,
    say,
    send,
    speak,
    tone,
)

SOCKET = f"{SPEECH}/stream"
PCM = {"response_format": "pcm", "stream_audio": True}


@pytest.fixture(autouse=True)
def speaker(engine):
    engine.profile, engine.handlers[SPEECH] = SPEAKER, speak


@pytest.fixture
def websocket(client):
    with client.socket(SOCKET) as websocket:
        yield websocket


@pytest.fixture
def no_pause(monkeypatch):
    """Keeps a slow machine from passing for a caller who pauses."""
    monkeypatch.setattr(speech, "PAUSE_SECONDS", 60)


@pytest.fixture
def running(engine):
    """The texts with "endless" in them that the engine is speaking. It goes on until its caller leaves."""
    texts = set()

    async def events(text):
        texts.add(text)
        try:
            yield event("delta", audio=b64(as_wav(tone(text))))
            while True:
                await asyncio.sleep(0.02)
                yield event("delta", audio=b64(bytes(100)))
        finally:
            texts.remove(text)

    async def handler(request, seen):
        if "endless" not in (text := seen.fields["input"]):
            return await speak(request, seen)
        if seen.fields.get("stream_format"):
            return StreamingResponse(events(text), media_type="text/event-stream")
        texts.add(text)
        await request.receive()
        texts.remove(text)
        return Response()

    engine.handlers[SPEECH] = handler
    return texts


def sentences_in(events):
    return [event["sentence_text"] for event in events if event["type"] == "audio.start"]


def spoken(messages, language="en", **options):
    buffer = SentenceBuffer()
    early = [text for message in messages for text in buffer.add(message, language, **options)]
    return [*early, buffer.take_all()]


@pytest.mark.parametrize(
    ("language", "messages", "expected"),
    [
        ("en", "Dr|.| Smith| paid| $3|.|50|.| He| left|!", ["Dr. Smith paid $3.50. ", "He left!"]),
        ("en", "See| example|.|com|.| Really|?|!| Yes", ["See example.com. ", "Really?! ", "Yes"]),
        ("en", "One. Two. And a third", ["One. Two. And a third"]),
        ("en", "One. Two. And| a third", ["One. Two. ", "And a third"]),
        (
            "en",
            "Ask |Dr. |Lee |or |Mr. |J. |Doe, |e.g. |in |the |U.S. |Army. |Go",
            ["Ask Dr. Lee or Mr. J. Doe, e.g. in the U.S. Army. ", "Go"],
        ),
        ("en", "One. |Two. ", ["One. ", "Two. ", ""]),
        ("en", "...| |Well|.| So", ["... Well. ", "So"]),
        ("de", "Am| 3|.| Mai| z|.| B|.| nicht|.| Gut", ["Am 3. Mai z. B. nicht. ", "Gut"]),
        ("en", "We open at 9 |a.m. |tomorrow. |Go", ["We open at 9 a.m. tomorrow. ", "Go"]),
        ("en", '"Why?" |she asked. |Well... |maybe', ['"Why?" she asked. ', "Well... maybe"]),
        ("en", "Ask Dr|.| |Lee|.| Go", ["Ask Dr. Lee. ", "Go"]),
        ("de", "Am |3. |Oktober |kam er. |Gut", ["Am 3. Oktober kam er. ", "Gut"]),
        ("de", "Am| 3|.| O|kt|ober| kam er|.| Gut", ["Am 3. Oktober kam er. ", "Gut"]),
        ("ja", "\uff13|\uff0e|\uff15|円|。|は", ["\uff13\uff0e\uff15円。", "は"]),
        ("zh", "你好|。|再|见|。", ["你好。", "再见。"]),
    ],
)
def test_sentences_are_found_in_a_models_tokens(language, messages, expected):
    assert spoken(messages.split("|"), language) == expected


@pytest.mark.parametrize(
    "text", ["Thanks for telling me. ", "No. ", "OK.", "See you in May.", "Take plan B.", "I am 25."]
)
def test_sentence_that_ends_like_an_abbreviation_is_spoken_without_more_text(websocket, engine, text):
    send(websocket, {}, text), read_until(websocket, "audio.done")
    assert engine.last.fields["input"] == text.strip()


def test_clauses_are_spoken_early_if_asked():
    assert spoken(["Well,", " yes", ", of", " course"], at_clauses=True) == ["Well, ", "yes, ", "of course"]


@given(
    st.lists(st.sampled_from(["Dr", ".", " ", "No", "3", "好", "。", "\n\n", '"', "?", "", "word " * 50]), max_size=60)
)
def test_no_text_is_lost_and_nothing_wordless_is_spoken_early(messages):
    *early, rest = spoken(messages)
    assert "".join(early) + rest == "".join(messages)
    assert all(map(splitting.has_words, early))


def test_sentence_that_never_ends_is_spoken_in_parts():
    assert max(map(len, spoken(["word "] * 2000))) <= splitting.LONGEST_WHOLE + 10


def test_short_text_is_one_sentence_in_the_engines_own_messages(websocket, no_pause):
    place = {"utterance_index": 0, "sentence_index": 0}
    assert say(websocket, {}, " Number 1. And more") == (
        [
            {"type": "audio.start", **place, "sentence_text": "Number 1. And more", "format": "wav"}
            | {"sample_rate": RATE, "channels": 1},
            {"type": "audio.done", **place, "total_bytes": 44 + RATE, "error": False},
            {"type": "session.done", "utterance_index": 0, "total_sentences": 1},
        ],
        as_wav(tone("1")),
    )
    assert say(websocket, " ") == ([{"type": "session.done", "utterance_index": 1, "total_sentences": 0}], b"")
    send(websocket, "session.close")
    assert closing_of(websocket) == ([], 1000, "")


@pytest.mark.parametrize("config", [{}, PCM, {"max_new_tokens": 99}])
@pytest.mark.parametrize("text", ["Number 1 is here.", "Number 1 is here. ", "Number 1 is here. And"])
def test_finished_sentence_is_spoken_without_input_done(websocket, config, text):
    send(websocket, config, text)
    events, audio = read_until(websocket, "audio.done")
    assert (sentences_in(events), audio[-RATE:]) == (["Number 1 is here."], tone("1"))
    assert say(websocket, " \N{THUMBS UP SIGN}")[0][-1]["total_sentences"] == 1 + text.endswith("And")


@pytest.mark.parametrize("text", ["We close at 9.", "That is $3.50.", "Call 911. "])
def test_sentence_that_ends_in_a_number_is_spoken_without_input_done(websocket, text):
    send(websocket, {}, text)
    assert sentences_in(read_until(websocket, "audio.done")[0]) == [text.strip()]


def test_sign_after_the_last_sentence_and_a_sentence_before_the_close_are_spoken(websocket, no_pause):
    assert sentences_in(say(websocket, {}, "Press it. ", "#")[0]) == ["Press it.", "#"]
    send(websocket, "One is here. Two is", "session.close")
    assert sentences_in(read_until(websocket, "audio.done")[0]) == ["One is here."]


def test_cancel_passes_a_large_configuration(websocket, running):
    send(websocket, PCM, "An endless one. ", {"ref_audio": b64(as_wav(tone("") * 99)), "ref_text": "Hi."})
    wait_until(lambda: running)
    send(websocket, "input.cancel")
    read_until(websocket, "input.cancelled")
    wait_until(lambda: not running)


def test_sentences_join_without_a_click(websocket):
    events, audio = say(websocket, PCM, "Number 1 is here. ", "Number 7 is here. ")
    first, second = np.frombuffer(audio, "<i2").reshape(2, -1)
    assert (events[-1]["total_sentences"], first.tobytes(), second[0]) == (2, tone("1"), first[-1])


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"split": False}, "One. "),
        ({"split_granularity": "none"}, "One. "),
        ({"task_type": "VoiceDesign"}, "One. "),
        ({}, "[S1] One. "),
    ],
)
def test_text_waits_for_input_done_where_it_must_stay_together(websocket, config, text):
    assert sentences_in(say(websocket, config, text, "Two. ", "Three.")[0]) == [f"{text}Two. Three."]


@pytest.mark.parametrize("config", [{"response_format": "pcm"}, PCM])
def test_chapter_in_one_message_is_the_speech_that_a_request_gets(client, websocket, config, no_pause):
    events, audio = say(websocket, config, CHAPTER)
    assert (sentences_in(events), len(audio)) == ([CHAPTER], 10 * RATE)
    assert audio == client.invoke(SPEECH, {"input": CHAPTER, "response_format": "pcm"}).content


@pytest.mark.parametrize("stream_audio", [False, True])
@pytest.mark.parametrize(
    ("config", "raw", "rate", "seconds"),
    [
        ({"response_format": "ulaw"}, "mulaw", 8000, 0.5),
        ({"response_format": "pcm", "sample_rate": 16000, "speed": 2}, "s16le", 16000, 0.25),
        ({"response_format": "mp3"}, None, RATE, 0.5),
        ({"response_format": "flac"}, None, RATE, 0.5),
    ],
    ids=str,
)
def test_formats(websocket, stream_audio, config, raw, rate, seconds):
    events, audio = say(websocket, config | {"stream_audio": stream_audio}, "Hi.")
    found, samples = decoded(audio, raw, rate)
    assert (events[0]["sample_rate"], found, pitch_of(samples, found)) == (rate, rate, pytest.approx(400, abs=6))
    assert len(samples) / rate == pytest.approx(seconds, abs=0.09)


def test_cancel_stops_the_sound_and_the_engine_and_drops_what_waits(engine, websocket, running):
    send(websocket, PCM, "An endless one. ", "Dropped. ", "input.done", "Also dropped", PCM | {"voice": "bo"}, "Too")
    assert (json.loads(websocket.recv(10))["type"], websocket.recv(10)) == ("audio.start", tone(""))
    send(websocket, "input.cancel")
    events, _ = read_until(websocket, "input.cancelled")
    assert [(event["type"], event.get("cancelled")) for event in events] == [
        ("audio.done", True),
        ("input.cancelled", None),
    ]
    wait_until(lambda: not running)
    events, audio = say(websocket, "Number 2")
    assert (events[-1], audio) == ({"type": "session.done", "utterance_index": 2, "total_sentences": 1}, tone("2"))
    assert [(seen.fields["input"], seen.fields.get("voice")) for seen in engine.seen] == [
        ("An endless one.", None),
        ("Number 2", "bo"),
    ]


@pytest.mark.parametrize("leaves", [False, True])
@pytest.mark.parametrize("config", [{}, PCM])
def test_all_pieces_stop_for_a_cancel_and_for_a_caller_who_leaves(client, websocket, running, config, leaves):
    send(websocket, config, CHAPTER.replace("Sentence", "Sentence endless"), "input.done")
    wait_until(lambda: len(running) == limits.PIECES_AT_ONCE)
    websocket.close() if leaves else send(websocket, "input.cancel")
    wait_until(lambda: not running)
    websocket.close()
    wait_until(lambda: client.metric("omni_sm_open_sockets") == client.metric("omni_sm_queue_bytes") == 0)


def test_cancel_with_nothing_to_stop_is_answered(websocket):
    send(websocket, {}, "input.cancel", "input.cancel")
    assert [websocket.recv(10) for _ in range(2)] == ['{"type":"input.cancelled"}'] * 2
    assert say(websocket, "Hi.")[0][-1]["utterance_index"] == 0


def test_new_configuration_applies_to_the_text_after_it(engine, websocket):
    say(websocket, {"voice": "ana"}, "One", {"voice": "bo"}, "Two")
    assert [(seen.fields["voice"], seen.fields["input"]) for seen in engine.seen] == [("ana", "One"), ("bo", "Two")]


@pytest.mark.parametrize(
    "message", ["hello", "[1]", "{oops", b"\0\1", '{"type": []}', '{"type":"input.text","text":4}']
)
def test_bad_message_is_answered_and_ends_only_a_socket_without_a_configuration(client, websocket, message):
    send(websocket, {})
    websocket.send(message)
    events, audio = say(websocket, "Hi.")
    assert (events[0]["type"], audio) == ("error", as_wav(tone("")))
    with client.socket(SOCKET) as other:
        other.send(message)
        assert closing_of(other)[:2] == ([json.dumps(events[0], separators=",:")], 1008)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"speed": 99}, "0.25 to 4"),
        ({"response_format": "wma"}, "ulaw, alaw"),
        ({"stream_audio": "perhaps"}, "stream_audio"),
        ({"language": "Klingon"}, "not a known language"),
        ({"word_timestamps": True}, "pcm"),
    ],
)
def test_refused_configuration_ends_the_socket(websocket, config, said):
    send(websocket, {}, config)
    frames, code, _ = closing_of(websocket)
    assert (said in json.loads(frames[0])["message"], code) == (True, 1008)


def test_sentence_that_fails_is_reported_and_the_next_is_spoken(engine, websocket):
    async def failing(request, seen):
        if "breaks" in seen.fields["input"]:
            events = [
                event("delta", audio=b64(as_wav(tone("")))),
                event("error", error={"message": "Gone.", "code": 500}),
            ]
            return StreamingResponse(events, media_type="text/event-stream")
        return JSONResponse({"detail": "No."}, 400) if "No" in seen.fields["input"] else await speak(request, seen)

    engine.handlers[SPEECH] = failing
    events, _ = say(websocket, PCM, "No way! ", "It breaks. ", "Yes. ")
    assert [event["error"] for event in events if event["type"] == "audio.done"] == [True, True, False]
    refused, broken = (event for event in events if event["type"] == "error")
    assert refused.pop("error")["type"] == "BadRequestError"
    assert refused == {"type": "error", "message": "Generation failed for utterance 0, sentence 0: No.", "code": 400}
    assert (broken["partial_audio"], broken["code"]) == (True, 500)


@pytest.mark.parametrize("config", [{}, PCM])
@pytest.mark.parametrize(("most", "truncated"), [(5, True), (6, None)])
def test_sentence_says_whether_the_callers_own_limit_has_cut_it(websocket, config, most, truncated):
    assert say(websocket, config | {"max_new_tokens": most}, "Hi.")[0][1].get("truncated") is truncated


def test_word_timestamps_come_after_their_audio(engine, websocket):
    times = [{"word": "Hi", "start_ms": 0, "end_ms": 400}]
    engine.reply(SPEECH, Response(as_wav(tone("")), headers={"X-Word-Timestamps": json.dumps(times)}))
    (_, audio, words, *_), binary = say(websocket, PCM | {"word_timestamps": True}, "Hi.")
    assert (base64.b64decode(audio["audio_b64"]), audio["chunk_end_ms"], binary) == (tone(""), 500, b"")
    assert (words["timestamps"], engine.last.fields["word_timestamps"]) == (times, True)


def test_text_that_waits_is_bounded(websocket):
    send(websocket, {"split": False}, *["a " * 20_000] * 3)
    _, code, reason = closing_of(websocket)
    assert (code, "120,000 characters" in reason) == (1009, True)


def test_caller_who_sends_far_ahead_is_held_back_and_loses_nothing(engine, websocket, monkeypatch):
    monkeypatch.setattr(speech, "_AHEAD_BYTES", 200)
    words = re.findall(r"\S+ ?", CHAPTER)
    assert " ".join(sentences_in(say(websocket, PCM, *words)[0])) == CHAPTER


def test_diffusion_model_speaks_on_the_socket(start, engine):
    engine.profile = replace(SPEAKER, kind="diffusion", abilities=Abilities(("audio",)))
    with start().socket(SOCKET) as websocket:
        assert say(websocket, PCM, "Hi.")[1] == tone("")
    assert engine.last.fields == {"input": "Hi.", "response_format": "wav"}


def test_socket_is_idle_only_while_nothing_is_spoken(start, engine):
    engine.gate.clear()
    with start(OMNI_SM_SOCKET_IDLE_TIMEOUT="0.3").socket(SOCKET) as websocket:
        send(websocket, {}, "Hi.", "input.done")
        time.sleep(0.8)
        engine.gate.set()
        frames, code, reason = closing_of(websocket)
    assert (len(frames), code, reason) == (4, 1008, "Idle for 0.3 s (OMNI_SM_SOCKET_IDLE_TIMEOUT).")


def test_drain_waits_for_an_utterance_but_not_for_an_idle_socket(client, engine, websocket, monkeypatch):
    monkeypatch.setattr(speech, "WRITING_SECONDS", 60)
    with client.socket(SOCKET) as configured, client.socket(SOCKET) as finished:
        send(configured, {}, "input.cancel"), configured.recv(10), say(finished, {}, "Hi.")
        send(websocket, {}, "Number 1 is here. "), read_until(websocket, "audio.done")
        drained = asyncio.run_coroutine_threadsafe(client.gateway.drain(60), client.url.loop)
        assert closing_of(configured)[:2] == closing_of(finished)[:2] == ([], 1001)
    assert say(websocket, "Number 2")[0][-1]["total_sentences"] == 2
    assert closing_of(websocket)[1] == 1001
    drained.result(10)
