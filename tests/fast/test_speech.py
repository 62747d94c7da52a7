"""What the gateway does for speech and other autoregressive requests."""

import base64
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from starlette.responses import JSONResponse, StreamingResponse

from omni_sm_serve.engine.causes import Causes
from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.gateway.request import languages
from omni_sm_serve.gateway.upstream import health
from omni_sm_serve.models import omnivoice, qwen3_tts
from omni_sm_serve.protocol.error_shape import error_type
from tests.support.fake_engine import AUTOREGRESSIVE
from tests.support.media import data_url, sound_of, wav
from tests.support.servers import error_of, wait_until
from tests.support.speech import say

SPEECH, CHAT = "/v1/audio/speech", "/v1/chat/completions"
TTS = replace(AUTOREGRESSIVE, main_route=SPEECH, stages=2, takes_named_adapters=False)
CLIP = {"ref_audio": data_url(wav(0.01), "audio/wav")}


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        ({"voice": "alloy", **CLIP}, CLIP),
        ({"speaker": {"id": "a"}, **CLIP}, CLIP),
        ({"voice": "ryan", "speaker_embedding": [1]}, {"speaker_embedding": [1]}),
        ({"voice": "ryan", "ref_audio": ""}, None),
        ({"voice": "ryan", "task_type": "CustomVoice", **CLIP}, None),
    ],
)
def test_a_clip_decides_the_voice_by_either_door(client, engine, sent, passed):
    own = {"input": "Hi.", "response_format": "wav"}
    client.invoke(SPEECH, sent | own)
    with client.socket(f"{SPEECH}/stream") as websocket:
        say(websocket, sent, "Hi.")
    assert [seen.fields for seen in engine.seen] == [(passed or sent) | own] * 2


@pytest.mark.parametrize(
    ("batch", "item", "passed"),
    [
        ({"voice": "ana"}, CLIP, CLIP),
        ({"voice": "ana"}, {"voice": None}, {"voice": "ana"}),
        ({"voice": "ana"}, {"speaker": "bo"}, {"voice": "bo"}),
        (CLIP, {"voice": "bo", "ref_audio": None}, CLIP),
        ({"language": "de"}, {"language": "Auto"}, {}),
    ],
)
def test_batch_item_inherits_what_it_does_not_set(client, engine, batch, item, passed):
    client.invoke(f"{SPEECH}/batch", batch | {"items": [item | {"input": "Hi."}]})
    assert engine.last.fields == passed | {"input": "Hi.", "response_format": "wav"}


@pytest.mark.parametrize(
    ("given", "name", "code"),
    [
        *((given, "English", "en") for given in ("en", "EN_us", " english ", "eng", "en-Latn-GB")),
        *((given, "Chinese", "zh") for given in ("zh-Hant-TW", "Mandarin", "Mandarin Chinese", "cmn")),
        ("ger", "German", "de"),
        ("el-GR", "Greek", "el"),
        ("Cantonese", "Cantonese", "yue"),
        ("Swahili", "Swahili", "sw"),
        ("ar-EG", "Arabic", "arb"),
        ("Auto", None, None),
    ],
)
def test_language_is_written_as_the_model_wants_it(given, name, code):
    by_code = omnivoice.FAMILY.read_pipeline(SimpleNamespace(sample_rate=1))
    assert [languages.for_model(given, Abilities(**own)) for own in ({}, by_code)] == [name, code]


def test_nonsense_is_no_language_but_a_dialect_of_the_model_is(start, engine):
    engine.profile = checkpoint("custom_voice")
    client = start()
    for given in ("Klingon", "tlh", "Englsh", "xx", "en-", "<|lang_end|>"):
        assert "not a known language" in error_of(client.invoke(SPEECH, {"input": "Hi.", "language": given}), 400)
    client.invoke(SPEECH, {"input": "Hi.", "language": "Beijing_Dialect"})
    assert [seen.fields["language"] for seen in engine.seen] == ["beijing_dialect"]


def checkpoint(variant):
    talker = SimpleNamespace(codec_language_id={"english": 1, "beijing_dialect": 2})
    found = qwen3_tts.FAMILY.read_config(SimpleNamespace(tts_model_type=variant, talker_config=talker))
    return replace(TTS, abilities=replace(TTS.abilities, **found))


@pytest.mark.parametrize(
    ("variant", "voices", "needs", "tries"),
    [
        ("custom_voice", ["default", "ana"], {"voice"}, 1),
        ("base", ["default", "ana"], {"ref_audio", "ref_text"}, 1),
        ("voice_design", ["default"], {"instructions", "task_type"}, 1),
        (None, ["default"], {"ref_audio", "ref_text"}, 2),
        (None, ["default"], {"instructions"}, 3),
    ],
)
def test_warm_up_finds_what_the_speech_model_needs(start, engine, logged, variant, voices, needs, tries):
    async def picky(request, seen):
        return JSONResponse({}, 200 if seen.fields.keys() == {"input", "max_new_tokens", *needs} else 400)

    engine.profile, engine.handlers[SPEECH] = checkpoint(variant), picky
    engine.reply("/v1/audio/voices", JSONResponse({"voices": voices}))
    start(OMNI_SM_WARMUP="")
    streamed = ["stream" in seen.fields for seen in engine.seen if seen.path == SPEECH]
    assert ("warm-up on" in logged.text, streamed) == (False, [False] * tries + [True] * (3 + 16 + 16))
    assert engine.last.fields.get("voice", "ana") == "ana"
    if clip := engine.last.fields.get("ref_audio"):
        rate, samples = sound_of(base64.b64decode(clip.partition(",")[2]))
        assert len(samples) == 3 * rate


@pytest.mark.parametrize(
    ("variant", "listed"),
    [
        ("base", {"ref_audio": {}, "task_type": {}}),
        ("custom_voice", {"task_type": {}}),
        ("voice_design", {"task_type": {"const": "VoiceDesign"}}),
    ],
)
def test_schema_offers_a_clip_only_where_the_model_can_clone(start, engine, variant, listed):
    body = {"content": {"application/json": {"schema": {"properties": {"ref_audio": {}, "task_type": {}}}}}}
    engine.profile = checkpoint(variant)
    engine.schema = {"paths": {SPEECH: {"post": {"requestBody": body}}}}
    served = start().get("/openapi.json").json()["paths"][SPEECH]["post"]["requestBody"]
    fields = served["content"]["application/json"]["schema"]["properties"]
    assert "ulaw" in fields.pop("response_format")["enum"]
    assert fields == listed | {"sample_rate": {"type": "integer"}, "split": {"type": "boolean", "default": True}}


def test_warm_up_bounds_the_talker_too(start, engine):
    engine.profile = replace(AUTOREGRESSIVE, stages=3)
    start(OMNI_SM_WARMUP="")
    assert [stage["max_tokens"] for stage in engine.last.fields["sampling_params_list"]] == [8, 64]


def test_warm_up_that_kills_a_stage_is_never_ready(start, engine, logged, monkeypatch):
    async def fatal(request, seen):
        engine.health = 503
        return JSONResponse({"detail": "EngineCore encountered an issue."}, 500)

    monkeypatch.setattr(health, "PROBE_SECONDS", 0.02)
    monkeypatch.setattr(health, "BAD_SECONDS", 0.3)
    engine.profile, engine.handlers[CHAT] = AUTOREGRESSIVE, fatal
    client = start(ready=False, OMNI_SM_WARMUP="")
    wait_until(lambda: "has died" in client.get("/ping").text)
    assert ("is ready" in logged.text, len(engine.seen)) == (False, 1)


def test_max_concurrency_admits_autoregressive_requests_in_their_order(start, engine):
    engine.profile = replace(AUTOREGRESSIVE, version="0.30.0")
    client = start(OMNI_SM_MAX_CONCURRENCY="1")
    engine.gate.clear()
    with ThreadPoolExecutor(6) as pool:
        for index, route in enumerate([SPEECH, CHAT, SPEECH, "/v1/completions", CHAT, SPEECH]):
            pool.submit(client.invoke, route, {"user": index})
            wait_until(lambda index=index: engine.seen and client.metric("omni_sm_queue_depth") == index)
        assert len(engine.seen) == 1
        engine.gate.set()
    assert [seen.fields["user"] for seen in engine.seen] == [*range(6)]


DELTA = 'data: {"delta": "a \\"error\\": {} b"}\n\n'
ERROR = 'event: speech.audio.error\ndata: {"type":"speech.audio.error","error":{"message":"no voice","code":400}}\n\n'


def test_stream_gets_its_status_from_its_first_chunk(client, engine):
    async def breaks_at_once():
        raise OSError
        yield

    engine.reply(SPEECH, StreamingResponse(iter(["", ERROR, "data: [DONE]\n\n"]), media_type="text/event-stream"))
    assert error_of(client.invoke(SPEECH, {}), 400) == "no voice"
    engine.reply(SPEECH, StreamingResponse(breaks_at_once(), media_type="audio/pcm"))
    error_of(client.invoke(SPEECH, {}), 502)


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ([DELTA], 200),
        ([DELTA, ERROR], 400),
        ([DELTA + ERROR], 400),
        ([DELTA, 'data: {"error": {"code": "x"}}\n\n'], 502),
    ],
)
def test_stream_that_fails_later_is_passed_on_and_counted_as_a_failure(client, engine, events, status):
    engine.reply(CHAT, StreamingResponse(iter(events), media_type="text/event-stream"))
    reply = client.invoke(CHAT, {})
    assert (reply.status_code, reply.text[: len(DELTA)]) == (200, DELTA)
    assert (f'"type":"{error_type(status)}"' in reply.text) == (status != 200)
    wait_until(lambda: client.metric("omni_sm_requests_total", status=str(status)) == 1)


STAGE = "(StageEngineCoreProc_stage1_replica0 pid=7) ERROR 12-26 08:01:43 [stage_engine_core_proc.py:193] "
API = "(APIServer pid=5) "
NOISE = [
    API + "WARNING 12-26 07:56:10 [system_utils.py:299] This can cause errors like `OSError: Too many open files`.",
    API + "WARNING 12-26 07:56:10 [utils.py:1] OSError: Too many open files",
]
DEAD = API + "ERROR 12-26 08:01:43 [orchestrator.py:1589] [Orchestrator] Stage-1 replica-0 is dead; evicting it"


@pytest.mark.parametrize(
    ("lines", "of_stage", "of_exit"),
    [
        (
            [
                STAGE + "StageEngineCoreProc encountered a fatal error.",
                STAGE + '    raise ValueError(f"Unsupported speaker: {speaker}")',
                STAGE + "ValueError: Unsupported speaker: vivian",
                API + "vllm.v1.engine.exceptions.EngineDeadError: See above.",
            ],
            "Stage 1 failed with ValueError: Unsupported speaker: vivian",
            "From its log: ValueError: Unsupported speaker: vivian ... EngineDeadError: See above.",
        ),
        ([DEAD], "Stage 1 ended without an exception, as it does when it is killed for lack of memory.", None),
        (
            [API + "torch.AcceleratorError: CUDA error", DEAD],
            "Stage 1 died. From the log: AcceleratorError: CUDA error",
            "From its log: AcceleratorError: CUDA error",
        ),
        (["main.py: error: unrecognized arguments: --x"], None, "From its log: error: unrecognized arguments: --x"),
    ],
)
def test_cause_is_the_stage_and_its_exception(lines, of_stage, of_exit):
    causes = Causes()
    for line in [*NOISE, *lines]:
        causes.note(line)
    assert (causes.of_stage(), causes.of_exit()) == (of_stage, of_exit)
