"""Speech that the gateway makes: long texts in pieces, and formats, rates and speeds that the engine lacks."""

import asyncio
import base64
import io
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import JSONResponse, Response, StreamingResponse

from omni_sm_serve import aws
from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.errors import InvocationError
from omni_sm_serve.gateway.speech import splitting
from omni_sm_serve.protocol import limits
from tests.support.fake_engine import opened
from tests.support.media import b64
from tests.support.sagemaker import BUCKET
from tests.support.servers import error_of, remarks_of, wait_until
from tests.support.speech import CHAPTER, RATE, SPEAKER, SPEECH, VOICES, as_wav, decoded, event, pitch_of, speak, tone


@pytest.fixture(autouse=True)
def speaker(engine):
    engine.profile = SPEAKER
    engine.handlers[SPEECH] = speak


def audio_of(reply):
    assert reply.status_code == 200, reply.text
    if "event-stream" not in reply.headers["content-type"]:
        return reply.content
    *deltas, done = map(json.loads, re.findall(r"^data: (.*)", reply.text, re.MULTILINE))
    assert done["type"] == "speech.audio.done"
    return b"".join(base64.b64decode(delta["audio"]) for delta in deltas)


@given(st.lists(st.sampled_from(["Dr. No left. ", "word ", "好", "。", ", ", "\n\n", "x" * 300, "... "]), max_size=300))
def test_pieces_join_to_the_text_and_each_has_something_to_say(parts):
    pieces = splitting.pieces_of(text := "".join(parts))
    assert "".join(pieces) == text
    assert len(pieces) == 1 or all(any(map(str.isalnum, piece)) for piece in pieces)


@pytest.mark.parametrize(
    ("language", "sentence"),
    [
        ("en", "Dr. Smith paid $3.50 on Jan. 5, and left. "),
        ("de", "Das ist z. B. der 3. Mai gewesen. "),
        ("zh", "今天天气很好，我们去公园散步。"),  # noqa: RUF001
        ("ja", "今日はいい天気ですね。"),
        ("ko", "오늘은 날씨가 좋습니다. "),
        ("ru", "Сегодня хорошая погода. "),
    ],
)
def test_text_is_split_only_between_its_sentences(language, sentence):
    pieces = splitting.pieces_of(sentence * 40, language)
    assert len(pieces) > 3
    assert {piece.replace(sentence, "") for piece in pieces} == {""}


@pytest.mark.parametrize("text", ["word " * 20_000, "好" * 100_000, "a, " * 33_000, "x" * 100_000], ids=len)
def test_text_without_a_full_stop_is_split_too(text):
    assert max(map(splitting.length_of, splitting.pieces_of(text))) <= splitting.LONGEST_WHOLE


def test_splitting_reads_a_text_without_words_a_few_times_at_most(monkeypatch):
    read, has_words = [], splitting.has_words
    monkeypatch.setattr(splitting, "has_words", lambda text: read.append(len(text)) or has_words(text))
    text = "-\n\n" * 3000
    assert (splitting.pieces_of(text), sum(read) <= 3 * len(text)) == ([text], True)


@pytest.mark.parametrize("how", [{}, {"stream_format": "audio"}, {"stream_format": "sse"}, {"stream": True}])
def test_chapter_is_spoken_in_order_in_one_voice_and_without_clicks(client, engine, how):
    async def first_comes_last(request, seen):
        await asyncio.sleep(0.1 if "Sentence 0" in seen.fields["input"] else 0)
        return await speak(request, seen)

    engine.handlers[SPEECH] = first_comes_last
    rate, samples = decoded(audio_of(client.invoke(SPEECH, {"input": CHAPTER, "voice": "ryan", "seed": 3, **how})))
    texts = sorted((seen.fields["input"] for seen in engine.seen), key=CHAPTER.index)
    assert ("".join(texts), len(texts) > 8, rate) == (CHAPTER, True, RATE)
    assert {(seen.fields["voice"], seen.fields["seed"]) for seen in engine.seen} == {("ryan", 3)}
    pieces = samples.reshape(len(texts), RATE // 2)
    expected = [np.frombuffer(tone(text), "<i2")[120:-120] for text in texts]
    assert np.array_equal(pieces[:, 120:-120] * 32768, expected)
    assert np.array_equal(pieces[:-1, -1], pieces[1:, 0])


@pytest.mark.parametrize(
    "fields",
    [
        {"split": False},
        {"max_new_tokens": 99},
        {"task_type": "VoiceDesign"},
        {"input": f"[S1]{CHAPTER}"},
        {"input": CHAPTER[:400], "speed": 2},
    ],
)
def test_one_piece_reaches_the_engine_as_it_was_sent(client, engine, fields):
    body = {"input": CHAPTER, "response_format": "mp3"} | fields
    assert client.invoke(SPEECH, body).content == as_wav(tone(body["input"]))
    assert [seen.fields for seen in engine.seen] == [{name: body[name] for name in body if name != "split"}]


@pytest.mark.parametrize("voice", [{}, {"voice": "Default"}, {"voice": {"id": "default"}}])
def test_text_is_not_split_if_each_piece_might_get_another_voice(start, engine, voice):
    engine.profile = replace(engine.profile, abilities=Abilities(("audio",)))
    client = start()
    assert (client.invoke(SPEECH, {"input": CHAPTER} | voice).status_code, len(engine.seen)) == (200, 1)
    assert "no voice is chosen" in error_of(client.invoke(SPEECH, {"input": CHAPTER * 20}), 413)


def test_longest_text_is_spoken_and_one_more_character_is_refused(client):
    text = (f"{CHAPTER} " * 60)[: limits.SPEECH_CHARS]
    reply = client.invoke(SPEECH, {"input": text})
    assert (
        len(reply.content)
        == 44 + len(splitting.pieces_of(text)) * RATE
        == int.from_bytes(reply.content[4:8], "little") + 8
    )
    assert "100,000" in error_of(client.invoke(SPEECH, {"input": f"{text}."}), 413)


@pytest.mark.parametrize("how", [{}, {"stream_format": "audio"}, {"stream_format": "sse"}], ids=str)
@pytest.mark.parametrize(
    ("fields", "raw", "rate", "seconds"),
    [
        ({"sample_rate": 8000}, None, 8000, 0.5),
        ({"response_format": "pcm", "sample_rate": "16000"}, "s16le", 16000, 0.5),
        ({"response_format": "ulaw"}, "mulaw", 8000, 0.5),
        ({"response_format": "alaw", "sample_rate": 16000}, "alaw", 16000, 0.5),
        ({"response_format": "mp3", "sample_rate": 8000}, None, 8000, 0.5),
        ({"response_format": "mp3", "sample_rate": 44100}, None, 44100, 0.5),
        ({"response_format": "opus", "sample_rate": 24000}, None, 48000, 0.5),
        ({"response_format": "aac"}, None, RATE, 0.5),
        ({"response_format": "flac", "sample_rate": 48000}, None, 48000, 0.5),
        ({"sample_rate": RATE, "speed": 2}, None, RATE, 0.25),
        ({"sample_rate": RATE, "speed": 0.25}, None, RATE, 2),
    ],
    ids=str,
)
def test_format_rate_and_speed_keep_the_pitch(client, how, fields, raw, rate, seconds):
    reply = client.invoke(SPEECH, {"input": "Hi.", **fields, **how})
    found, samples = decoded(audio_of(reply), raw, rate)
    padding = 2000 / rate if fields.get("response_format") in ("mp3", "aac") else 0
    assert (found, pitch_of(samples, found)) == (rate, pytest.approx(400, abs=6))
    assert len(samples) / found == pytest.approx(seconds, abs=padding + seconds * 0.1)
    assert not raw or f"rate={rate}" in reply.headers["content-type"] or f'"sample_rate":{rate}' in reply.text


@pytest.mark.parametrize("name", ["mp3", "opus", "aac", "flac", "ulaw"])
def test_stream_begins_while_the_engine_is_still_speaking(client, engine, name):
    async def events():
        yield event("delta", audio=b64(as_wav(tone("4") * 2)))
        await opened(ending)
        yield event("done")

    ending = threading.Event()
    engine.reply(SPEECH, StreamingResponse(events(), media_type="text/event-stream"))
    body = {"input": "Hi.", "response_format": name, "stream_format": "audio"}
    with client.stream("POST", SPEECH, json=body, timeout=10) as reply:
        received = 0
        for chunk in reply.iter_raw():
            if (received := received + len(chunk)) > 3000:
                ending.set()


def test_stream_goes_on_after_a_short_first_piece_while_the_second_is_spoken(client, engine):
    async def events():
        yield event("delta", audio=b64(as_wav(tone("4"))))
        await opened(ending)
        yield event("done")

    async def second_is_slow(request, seen):
        is_first = seen.fields["input"].startswith("Sure")
        return await speak(request, seen) if is_first else StreamingResponse(events(), media_type="text/event-stream")

    engine.handlers[SPEECH], ending = second_is_slow, threading.Event()
    body = {"input": f"Sure! {'Word ' * 79}ends.", "response_format": "pcm", "stream_format": "audio"}
    with client.stream("POST", SPEECH, json=body, timeout=10) as reply:
        received = 0
        for chunk in reply.iter_raw():
            if (received := received + len(chunk)) > 1.5 * RATE:
                ending.set()
    assert received == 2 * RATE


def test_reply_has_the_sum_of_its_pieces_tokens_and_describes_its_sound(client):
    tokens, body = 5 * len(splitting.pieces_of(CHAPTER)), {"input": CHAPTER, "sample_rate": 8000}
    headers = client.invoke(SPEECH, body).headers
    names = ("x-vllm-omni-output-tokens", "x-audio-sample-rate", "x-audio-channels")
    assert [int(headers[name]) for name in names] == [tokens, 8000, 1]
    done = json.loads(client.invoke(SPEECH, body | {"stream": True}).text.rpartition("data:")[2])
    assert done["usage"] == {"output_tokens": tokens, "input_token_details": {"text_tokens": tokens}}


@pytest.mark.parametrize("how", [{}, {"response_format": "ulaw"}])
@pytest.mark.parametrize(("most", "is_cut"), [(5, True), (6, False)])
def test_reply_says_whether_the_callers_own_limit_has_cut_it(client, how, most, is_cut):
    body = {"input": "Hi.", "max_new_tokens": most, **how}
    said = remarks_of(client.invoke(SPEECH, body))
    done = json.loads(client.invoke(SPEECH, body | {"stream_format": "sse"}).text.rpartition("data:")[2])
    assert (said, done.get("truncated")) == (("truncated=true", True) if is_cut else (None, None))


@pytest.mark.parametrize("fields", [{"input": CHAPTER}, {"input": "20", "sample_rate": 8000}])
def test_piece_without_samples_is_an_error(client, engine, fields):
    async def mute(request, seen):
        return Response(as_wav(b"")) if "20" in seen.fields["input"] else await speak(request, seen)

    engine.handlers[SPEECH] = mute
    assert "no sound" in error_of(client.invoke(SPEECH, fields), 502)


def test_later_piece_of_a_stream_is_tried_in_halves_and_its_first_try_is_not_heard(client, engine):
    async def runs_away(request, seen):
        if seen.fields["input"] == texts[0]:
            await opened(retried)
        elif seen.fields["input"] == texts[1]:
            limit = event("error", error={"message": "Qwen3-TTS Base did not emit codec EOS before", "code": 500})
            return StreamingResponse(
                [event("delta", audio=b64(as_wav(tone("9")))), limit], media_type="text/event-stream"
            )
        elif seen.fields["input"] not in texts:
            retried.set()
        return await speak(request, seen)

    engine.handlers[SPEECH], retried, texts = runs_away, threading.Event(), splitting.pieces_of(CHAPTER)
    reply = client.invoke(SPEECH, {"input": CHAPTER, "response_format": "pcm", "stream": True})
    assert len(audio_of(reply)) == (len(texts) + 1) * RATE


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"response_format": "wma"}, "ulaw, alaw"),
        ({"response_format": "opus", "sample_rate": 44100}, "8000, 12000"),
        *(({"sample_rate": rate}, "4000 to 192000") for rate in (0, -8000, 8000.5, "8k", True, [8000], 10**30)),
        ({"sample_rate": 8000, "speed": "fast"}, "0.25 to 4"),
        ({"split": "no"}, "true or false"),
        ({"stream_format": "json"}, "audio or sse"),
    ],
)
def test_bad_value_is_refused_before_the_engine(client, engine, fields, said):
    assert (said in error_of(client.invoke(SPEECH, {"input": "Hi."} | fields), 400), engine.seen) == (True, [])


def test_caller_who_leaves_stops_all_pieces(client, engine):
    running = set()

    async def until_left(request, seen):
        running.add(seen.fields["input"])
        await request.receive()
        running.remove(seen.fields["input"])
        return Response()

    engine.handlers[SPEECH] = until_left
    with client.raw_call(SPEECH, {"input": CHAPTER}):
        wait_until(lambda: len(running) == limits.PIECES_AT_ONCE)
    wait_until(lambda: not running)
    assert len(engine.seen) == limits.PIECES_AT_ONCE


def test_short_request_does_not_wait_behind_a_chapter(start, engine):
    client = start(OMNI_SM_MAX_CONCURRENCY="2")
    engine.gate.clear()
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(client.invoke, SPEECH, {"input": CHAPTER})]
        wait_until(lambda: len(engine.seen) == 2)
        replies.append(pool.submit(client.invoke, SPEECH, {"input": "Hi."}))
        wait_until(lambda: client.metric("omni_sm_queue_depth") == 1)
        engine.gate.set()
    assert [reply.result().status_code for reply in replies] == [200, 200]
    assert [seen.fields["input"] for seen in engine.seen].index("Hi.") <= 3


@pytest.mark.parametrize(("longest", "is_whole"), [(150, True), (30, False)])
def test_piece_that_reaches_the_models_limit_is_tried_in_halves_and_is_then_an_error(client, engine, longest, is_whole):
    spoken = []

    async def limited(request, seen):
        if len(seen.fields["input"]) > longest:
            return JSONResponse({"error": {"message": "Qwen3-TTS Base did not emit codec EOS before"}}, 500)
        spoken.append(seen.fields["input"])
        return await speak(request, seen)

    engine.handlers[SPEECH], text = limited, " ".join(f"Sentence {number} is short." for number in range(30))
    reply = client.invoke(SPEECH, {"input": text})
    if is_whole:
        assert ("".join(sorted(spoken, key=text.index)), len(reply.content)) == (text, 44 + len(spoken) * RATE)
    else:
        assert "would be cut" in error_of(reply, 502)


@pytest.mark.parametrize("how", [{}, {"stream_format": "audio"}])
def test_short_text_that_reaches_the_models_limit_is_tried_in_halves_too(client, engine, how):
    async def limited(request, seen):
        if len(seen.fields["input"]) > 20:
            return JSONResponse({"error": {"message": "Qwen3-TTS did not emit codec EOS before"}}, 500)
        return await speak(request, seen)

    engine.handlers[SPEECH] = limited
    audio = audio_of(client.invoke(SPEECH, {"input": "Sentence 1. Sentence 2.", "response_format": "pcm", **how}))
    assert (audio[:RATE], audio[-1000:]) == (tone("1"), tone("2")[-1000:])


def test_batch_items_have_every_length_and_format_and_fail_alone(client, engine):
    async def picky(request, seen):
        return JSONResponse({"detail": "No."}, 400) if seen.fields["input"] == "No." else await speak(request, seen)

    engine.handlers[SPEECH] = picky
    items = [{"input": CHAPTER}, {"input": "No."}, {"input": "1", "response_format": "ulaw", "max_new_tokens": 5}]
    reply = client.invoke(f"{SPEECH}/batch", {"seed": 3, "items": items}).json()
    chapter, refused, cut = reply["results"]
    assert (reply["total"], reply["succeeded"], reply["failed"]) == (3, 2, 1)
    assert base64.b64decode(chapter["audio_data"]) == client.invoke(SPEECH, {"input": CHAPTER, "seed": 3}).content
    assert (chapter["usage"], "truncated" in chapter) == ({"output_tokens": 50}, False)
    assert refused == {"index": 1, "status": "error", "error": "No."}
    assert (len(base64.b64decode(cut["audio_data"])), cut["truncated"]) == (4000, True)
    assert {seen.fields["seed"] for seen in engine.seen} == {3}


@pytest.mark.parametrize(
    ("items", "said"),
    [
        *((items, "1 to 32") for items in (None, [], "Hi.", [{"input": "Hi."}] * 33)),
        *(([{"input": "Hi."}, item], "Item 1: An item is") for item in ("Hi.", {}, {"input": 5})),
        ([{"input": "Hi.", "response_format": "wma"}], "Item 0: response_format"),
    ],
)
def test_bad_batch_is_refused_before_the_engine(client, engine, items, said):
    assert (said in error_of(client.invoke(f"{SPEECH}/batch", {"items": items}), 400), engine.seen) == (True, [])


def test_batch_item_with_an_unknown_language_fails_alone(client):
    items = [{"input": "Hi.", "language": language} for language in ("Klingon", "de")]
    bad, good = client.invoke(f"{SPEECH}/batch", {"items": items}).json()["results"]
    assert ("not a known language" in bad["error"], good["status"]) == (True, "success")


def test_unknown_model_fails_a_whole_batch(client, engine):
    engine.reply(SPEECH, JSONResponse({"detail": "No such model."}, 404))
    assert "No such" in error_of(client.invoke(f"{SPEECH}/batch", {"model": "x", "items": [{"input": "a"}] * 2}), 404)


def test_piece_that_fails_ends_the_reply_with_an_error_in_every_mode(client, engine):
    async def failing(request, seen):
        return JSONResponse({"detail": "No."}, 400) if "20" in seen.fields["input"] else await speak(request, seen)

    engine.handlers[SPEECH], caller = failing, aws.Client(client.url)
    for call, how in (
        (caller.invoke, {}),
        (caller.invoke_stream, {"stream": True}),
        (caller.invoke_stream, {"stream_format": "audio"}),
    ):
        with pytest.raises(InvocationError):
            call(SPEECH, {"input": CHAPTER, **how})


def test_chapter_goes_to_s3_in_the_format_of_its_suffix(start, bucket):
    client = start(OMNI_SM_S3_PREFIXES=f"s3://{BUCKET}")
    reply = client.invoke(SPEECH, {"input": CHAPTER}, attributes=f"output=s3://{BUCKET}/chapter.aac")
    assert reply.json()["outputs"][0]["content_type"] == "audio/aac"
    rate, samples = decoded(bucket.get_object(Bucket=BUCKET, Key="chapter.aac")["Body"].read())
    assert len(samples) / rate == pytest.approx(len(splitting.pieces_of(CHAPTER)) / 2, abs=0.1)


def test_client_keeps_telephone_audio_as_it_is(client):
    (sound,) = aws.Client(client.url).invoke(SPEECH, {"input": "Hi.", "response_format": "ulaw"}).media
    assert (sound.suffix, len(sound.data)) == (".ulaw", 4000)


@pytest.mark.parametrize("model", ["tts-1", "tts-1-hd", "gpt-4o-mini-tts", "gpt-4o-mini-tts-2025-03-20"])
def test_openais_names_and_language_codes_mean_the_models_own(start, engine, model):
    client = start(OMNI_SM_VOICE_ALIASES="alloy=ryan, Nova = vivian")
    client.invoke(SPEECH, {"input": "Hi.", "model": model, "voice": "NOVA", "language": "EN_us"})
    assert engine.last.fields == {"input": "Hi.", "voice": "vivian", "language": "English"}


def test_openais_request_for_pcm_is_streamed_only_on_its_own_path(client, engine):
    body = {"input": "Hi.", "model": "gpt-4o-mini-tts", "voice": "alloy", "response_format": "pcm"}
    client.post(SPEECH, json=body), client.post(SPEECH, json=body | {"stream": False}), client.invoke(SPEECH, body)
    assert [seen.fields.get("stream_format") for seen in engine.seen] == ["audio", None, None]


def test_model_that_only_clones_lists_no_default_voice(start, engine):
    engine.profile = replace(engine.profile, abilities=Abilities(("audio",), voice_source="clip"))
    engine.reply(VOICES, JSONResponse({"voices": ["anna", "default"], "uploaded_voices": []}))
    assert start().get(VOICES).json()["voices"] == ["anna"]


def test_clip_without_sound_is_refused(client, engine):
    silence = b64(as_wav(np.full(2 * RATE, 300, "<i2").tobytes()))
    for route, name in ((SPEECH, "ref_audio"), (VOICES, "audio_sample")):
        assert "no sound" in error_of(client.invoke(route, {"input": "Hi.", name: silence}), 400)
    assert client.invoke(SPEECH, {"input": "Hi.", "ref_audio": b64(as_wav(bytes(RATE) + tone("")))}).status_code == 200


def test_clip_whose_timestamps_start_late_is_heard(client):
    with av.open(clip := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("flac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.frombuffer(bytes(RATE) + tone(""), "<i2")[None], "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 60 * RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert client.invoke(SPEECH, {"input": "Hi.", "ref_audio": b64(clip.getvalue())}).status_code == 200
