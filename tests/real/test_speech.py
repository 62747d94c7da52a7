"""Qwen3-TTS: `tts` is its CustomVoice model, and `tts-base` the one that clones."""

import base64
import io
import json
import re
import time
from importlib.resources import files

import numpy as np
import pytest
import yaml

from omni_sm_serve.gateway.speech.splitting import pieces_of
from tests.support.media import data_url, sound_of, wav
from tests.support.sagemaker import local_sagemaker, runtime_client
from tests.support.servers import Client, error_of, remarks_of, wait_until
from tests.support.speech import read_until, say, send
from tests.support.tiers import on

SPEECH, VOICES = "/v1/audio/speech", "/v1/audio/voices"
FRAME_BYTES = 2 * 1920
HELLO = {"input": "Hello there.", "seed": 3}
UNSTOPPING = {"extra_params": {"top_k": 2048, "temperature": 2}}
ENDLESS = {"input": "Hello.", "max_new_tokens": 4000, "response_format": "pcm", **UNSTOPPING}


def clip(samples, rate=24000):
    import soundfile

    soundfile.write(buffer := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
    return data_url(buffer.getvalue(), "audio/wav")


def noise(seed):
    return {"ref_audio": clip(np.random.default_rng(seed).uniform(-0.5, 0.5, 36_000)), "ref_text": "Hi."}


def speak(client, **fields):
    reply = client.invoke(SPEECH, HELLO | fields)
    assert reply.status_code == 200, reply.text
    return reply.content


def frames_in_chunks(client, **fields):
    text = speak(client, **fields | {"stream_format": "sse", "response_format": "pcm"})
    events = map(json.loads, re.findall(rb"^data: (.*)", text, re.MULTILINE))
    return [len(base64.b64decode(event["audio"])) // FRAME_BYTES for event in events if event.get("audio")]


def speak_on_socket(client, **config):
    with client.socket(f"{SPEECH}/stream") as websocket:
        return say(websocket, config, HELLO["input"])[1]


def aborted(client):
    return set(re.findall(r"\[Orchestrator\] Aborted request\(s\) \['(.+?)'", client.server.log.read_text()))


@pytest.mark.parametrize("model", [on("tts"), on("tts-base", marks=pytest.mark.newest)])
def test_warm_up_runs_the_model_although_lora_is_on(served, model):
    client = served(model)
    assert "warm-up on" not in client.server.log.read_text()
    assert "takes no adapters" in error_of(client.invoke(SPEECH, HELLO | {"lora": "ink"}), 400)


@pytest.mark.model("tts-base")
def test_own_deploy_file_wins_and_the_log_says_what_it_gives_up(served):
    client = served("tts-base")
    assert frames_in_chunks(client, **noise(1))[0] == 1
    assert "may fall silent after its first 80 ms" in client.server.log.read_text()


def test_engines_own_deploy_file_gets_growing_chunks(launch, models, tmp_path):
    deploy = yaml.safe_load((models / "tts/deploy.yaml").read_text())
    del deploy["connectors"]  # the rest makes it small enough for a CPU
    deploy |= {"base_config": str(files("vllm_omni") / "deploy/qwen3_tts.yaml"), "model_runner": "v1"}
    (tmp_path / "deploy.yaml").write_text(yaml.safe_dump(deploy))
    with launch("tts", SM_VLLM_DEPLOY_CONFIG=str(tmp_path / "deploy.yaml")) as server, Client(server.url) as client:
        server.wait_until_ready(550)
        body = {"voice": "ryan", "response_format": "pcm", "max_new_tokens": 60, **UNSTOPPING}
        assert frames_in_chunks(client, **body)[:6] == [2, 2, 4, 4, 8, 16]
        assert frames_in_chunks(client, **body, initial_codec_chunk_frames=7)[:2] == [7, 25]
        whole, streamed = (
            np.frombuffer(speak(client, **body, **how), "<i2").astype(int) for how in ({}, {"stream_format": "audio"})
        )
        assert np.abs(whole - streamed).max() <= 2 < whole.std()
        assert "may fall silent" not in server.log.read_text()


@pytest.mark.model("tts")
def test_chunked_and_sse_speech_are_the_whole_speech_in_pieces(served):
    client, body = served("tts"), HELLO | {"voice": "ryan", "response_format": "pcm"}
    with local_sagemaker(client.url):

        def streamed(stream_format):
            reply = runtime_client().invoke_endpoint_with_response_stream(
                EndpointName="tts",
                ContentType="application/json",
                CustomAttributes=f"route={SPEECH}",
                Body=json.dumps(body | {"stream_format": stream_format}),
            )
            return [event["PayloadPart"]["Bytes"] for event in reply["Body"]]

        chunks, text = streamed("audio"), b"".join(streamed("sse"))
    *deltas, done = (json.loads(event) for event in re.findall(rb"^data: (.*)", text, re.MULTILINE))
    assert (len(chunks) > 1, len(deltas) > 1, done["type"]) == (True, True, "speech.audio.done")
    assert b"".join(chunks) == b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == speak(client, **body)


@pytest.mark.model("tts")
def test_every_caller_who_leaves_a_stream_stops_its_generation(served):
    client = served("tts")

    before = aborted(client)
    for stream_format in ("audio", "sse") * 14:
        with client.stream("POST", SPEECH, json=ENDLESS | {"stream_format": stream_format}) as reply:
            next(reply.iter_raw())
    for _ in range(2):
        with client.socket(f"{SPEECH}/stream") as websocket:
            send(websocket, ENDLESS | {"stream_audio": True}, "Hello.", "input.done")
            websocket.recv(60), websocket.recv(60)
    wait_until(lambda: len(aborted(client) - before) == 30, 60)


@pytest.mark.parametrize("stream_audio", [True, False])
@pytest.mark.model("tts")
def test_cancel_frees_the_engine_and_leaves_the_socket_usable(served, stream_audio):
    client, before = served("tts"), aborted(served("tts"))
    begun = client.server.log.read_text().count("TTS speech request")
    with client.socket(f"{SPEECH}/stream") as websocket:
        send(websocket, ENDLESS | {"stream_audio": stream_audio}, "A finished sentence. ")
        wait_until(lambda: client.server.log.read_text().count("TTS speech request") > begun)
        time.sleep(0.5)  # that line comes just before the stage has the request
        send(websocket, "input.cancel")
        read_until(websocket, "input.cancelled")
        wait_until(lambda: len(aborted(client) - before) == 1)
        assert say(websocket, {"seed": 3}, HELLO["input"])[1] == speak(client)


@pytest.mark.newest
@pytest.mark.model("tts-base")
def test_socket_speaks_each_sentence_as_it_ends_in_the_cloned_voice(served):
    client, config = served("tts-base"), noise(1) | {"seed": 3, "response_format": "ulaw"}
    with client.socket(f"{SPEECH}/stream") as websocket:
        send(websocket, config | {"stream_audio": True}, "Hello", " there", ".", " And")
        events, first = read_until(websocket, "audio.done")
        assert (events[0]["sample_rate"], say(websocket, " more")[0][-1]["total_sentences"]) == (8000, 2)
    assert first == speak(client, **config, stream_format="audio")


@pytest.mark.model("tts")
def test_batch_speaks_a_long_item_as_a_request_would(served):
    client, text = served("tts"), "".join(f"This is sentence {number} of a story. " for number in range(16))
    (result,) = client.invoke(f"{SPEECH}/batch", {"seed": 3, "items": [{"input": text}]}).json()["results"]
    frames = len(sound_of(base64.b64decode(result["audio_data"]))[1]) // 1920
    assert frames == len(sound_of(speak(client, input=text))[1]) // 1920 >= 3 * 11
    assert frames <= result["usage"]["output_tokens"] <= frames + 6


@pytest.mark.newest
@pytest.mark.model("tts-base")
def test_long_text_is_its_pieces_in_the_cloned_voice(served):
    client, text = served("tts-base"), "".join(f"This is sentence {number} of a story. " for number in range(16))
    pieces = [sound_of(speak(client, input=piece, **noise(1)))[1] for piece in pieces_of(text)]
    whole = sound_of(speak(client, input=text, **noise(1)))[1]
    assert (len(pieces), len(whole)) == (3, sum(map(len, pieces)))
    assert np.abs(whole[: len(pieces[0]) - 120].astype(int) - pieces[0][:-120]).mean() < pieces[0].std() / 10


@pytest.mark.newest
@pytest.mark.parametrize("how", [{}, {"stream_format": "audio"}])
@pytest.mark.model("tts-base")
def test_speech_for_a_telephone(served, how):
    client = served("tts-base")
    _, own = sound_of(speak(client, **noise(1), language="English"))
    assert len(speak(client, **noise(1), **how, language="en-US", response_format="ulaw")) == len(own) // 3


@pytest.mark.parametrize("stream_format", [None, "audio", "sse"])
@pytest.mark.model("tts")
def test_input_that_is_too_long_gets_a_400(served, stream_format):
    body = {"input": "a" * 9000, "stream_format": stream_format, "split": False}
    assert "4,096" in error_of(served("tts").invoke(SPEECH, body), 400)


@pytest.mark.model("tts")
def test_input_that_leaves_room_for_one_token_gets_a_400(served):
    body = {"input": "a" * 4085, "split": False}
    assert "4,095 tokens" in error_of(served("tts").invoke(SPEECH, body, timeout=30), 400)


@pytest.mark.model("tts")
def test_speech_that_the_models_length_cuts_is_an_error(served):
    body = {"input": "a" * 4070, "split": False, "seed": 3, **UNSTOPPING}
    assert "the model's length" in error_of(served("tts").invoke(SPEECH, body), 500)


@pytest.mark.model("tts")
def test_speech_that_the_deploy_files_limit_cuts_is_an_error(served):
    assert "limit of 300 tokens" in error_of(served("tts").invoke(SPEECH, HELLO | UNSTOPPING | {"split": False}), 500)


@pytest.mark.newest
@pytest.mark.model("tts-base")
def test_speech_that_the_callers_own_limit_cuts_says_so(served):
    client, body = served("tts-base"), HELLO | noise(1)
    whole, cut = (client.invoke(SPEECH, body | {"max_new_tokens": most}) for most in (500, 2))
    said = [remarks_of(reply) for reply in (whole, cut)]
    assert (cut.status_code, said) == (200, [None, "truncated=true"])
    assert 44 < len(cut.content) < len(whole.content)
    assert b'"truncated":true' in speak(client, **noise(1), max_new_tokens=2, stream_format="sse")


@pytest.mark.model("tts")
def test_batch_item_with_a_null_voice_keeps_its_speaker(served):
    def heard(item, **batch):
        return served("tts").invoke(f"{SPEECH}/batch", batch | {"items": [{"input": "Hi.", **item}]}).json()["results"]

    assert heard({"speaker": "ryan", "voice": None}, voice="vivian") == heard({}, voice="ryan") != heard({})


@pytest.mark.model("tts")
def test_custom_voice_model_refuses_what_it_cannot_do(served):
    client = served("tts")
    assert "Base" in error_of(client.invoke(SPEECH, HELLO | {"task_type": "Base", "speaker_embedding": [1] * 32}), 400)
    assert "route=/v1/audio/speech" in error_of(client.invoke(None, HELLO), 400)
    assert "Base" in error_of(client.invoke(SPEECH, HELLO | noise(0)), 400)
    assert SPEECH in error_of(client.invoke("/v1/audio/generate", HELLO), 400)


@pytest.mark.model("tts-base")
@pytest.mark.newest
def test_base_clones_each_callers_own_clip_whatever_the_label(served):
    client, first, second = served("tts-base"), noise(1), noise(2)
    labelled = [speak(client, voice="alloy", **own) for own in (first, second)]
    assert labelled == [speak(client, **own) for own in (first, second)]
    assert labelled[0] != labelled[1]
    assert speak(client, voice="a label that is new", **first) == labelled[0]


@pytest.mark.model("tts-base")
@pytest.mark.newest
def test_base_clones_the_clip_of_a_batch_item_and_of_a_socket(served):
    client, clips = served("tts-base"), [noise(3), noise(4), noise(5), noise(6)]

    def in_batch(own):
        batch = {"voice": "echo", "items": [{"input": HELLO["input"], **own}]}
        return base64.b64decode(client.invoke(f"{SPEECH}/batch", batch).json()["results"][0]["audio_data"])

    heard = [*map(in_batch, clips[:2]), *(speak_on_socket(client, voice="echo", **own) for own in clips[2:])]
    assert heard == [speak(client, seed=None, **own) for own in clips]
    assert len(set(heard)) == 4


@pytest.mark.model("tts-base")
@pytest.mark.newest
def test_base_takes_only_the_timbre_of_a_clip_if_asked(served):
    tone = {"ref_audio": clip(0.9 * np.sin(np.arange(36_000) / 40))}
    voices = [
        speak(served("tts-base"), x_vector_only_mode=True, voice="alloy", **own) for own in (tone, noise(1), tone)
    ]
    assert voices[0] == voices[2] != voices[1]


@pytest.mark.model("tts-base")
@pytest.mark.newest
def test_base_speaks_with_the_embedding_that_it_is_given(served):
    voices = [speak(served("tts-base"), task_type="Base", speaker_embedding=[sign * 9.0] * 32) for sign in (1, -1)]
    assert voices[0] != voices[1]


@pytest.mark.parametrize("profile", [{"ref_code_length": [12]}, {}])
@pytest.mark.newest
@pytest.mark.tier("ci")
def test_base_takes_a_precomputed_voice_only_in_its_own_mode(profile):
    from omni_sm_serve.plugins.models.qwen3_tts import check_prompt

    def prompt(x_vector_only):
        given = {"text": ["Hi."], "task_type": ["Base"], "speaker": ["ana"], "x_vector_only_mode": [x_vector_only]}
        return {"additional_information": given | profile}

    assert check_prompt(prompt(not profile), [], None) == prompt(not profile)
    with pytest.raises(ValueError, match="another x_vector_only_mode"):
        check_prompt(prompt(bool(profile)), [], None)


@pytest.mark.model("tts-base")
@pytest.mark.newest
def test_base_with_stored_voices(served):
    client, own = served("tts-base"), noise(7)
    inline = speak(client, **own)
    for name in ("ana", "the same again"):
        upload = {"name": name, "consent": "yes", "ref_text": "Hi.", "audio_sample": own["ref_audio"]}
        assert client.invoke(VOICES, upload).status_code == 200
        assert len(sound_of(speak(client, voice=name))[1]) > 0
    assert speak(client, voice="ana") == speak(client, voice="the same again")
    assert speak(client, voice="ana", **noise(8)) == speak(client, **noise(8)) != inline
    error_of(client.invoke(SPEECH, HELLO), 400)
    stored, embedding = speak(client, voice="ana"), {"task_type": "Base", "speaker_embedding": [9.0] * 32}
    assert speak(client, voice="ana", **embedding) == speak(client, **embedding)
    assert speak(client, voice="ana") == stored


@pytest.mark.model("tts-base")
@pytest.mark.tier("ci")
def test_clip_is_sent_again_as_the_talker_may_have_forgotten(served):
    """On 0.28, the API and the talker each keep 256 clips, and a refused request renews a clip in the API alone."""
    client = served("tts-base")
    first, *others = (
        {"ref_audio": data_url(wav(1 + n / 999), "audio/wav"), "x_vector_only_mode": True} for n in range(257)
    )
    before = speak(client, **first)
    for start in range(0, 255, 15):
        items = [HELLO | own for own in others[start : start + 15]]
        assert client.invoke(f"{SPEECH}/batch", {"items": items}).json()["succeeded"] == 15
    error_of(client.invoke(SPEECH, HELLO | first | {"extra_params": {"top_k": 0.5}}), 400)
    speak(client, **others[-1])
    assert speak(client, **first) == before


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        (lambda: {"ref_audio": clip([0.5, -0.5] * 24_000 + [np.nan])}, "finite"),
        (lambda: {"ref_audio": data_url(wav(2, 600), "audio/wav")}, "600 samples a second"),
        (lambda: {"ref_audio": data_url(wav(2, 384_000), "audio/wav")}, "384,000 samples a second"),
        (lambda: {"ref_audio": None, "speaker_embedding": [[1.0, 2.0]] * 32}, "one row"),
        (lambda: {"ref_audio": None, "speaker_embedding": [1e39] * 32}, "finite"),
        (lambda: {"seed": None, "extra_params": {"tts_local_seed": "one"}}, "tts_local_seed"),
        (lambda: {"extra_params": {"top_k": 0.5}, "stream_format": "audio"}, "top_k"),
        (lambda: {"extra_params": {"top_k": 2**70}}, "parameter"),
        (lambda: {"task_type": "VoiceDesign", "instructions": "Calm.", "ref_text": None}, "VoiceDesign"),
        (lambda: {"task_type": "VoiceDesign", "instructions": "Calm.", "ref_text": None, "ref_audio": None}, "Design"),
    ],
)
@pytest.mark.model("tts-base")
@pytest.mark.newest
def test_base_refuses_what_would_kill_its_stage(served, fields, said):
    client = served("tts-base")
    assert said in error_of(client.invoke(SPEECH, HELLO | noise(9) | {"task_type": "Base"} | fields()), 400)
    speak(client, **noise(9))


@pytest.mark.model("tts-base")
@pytest.mark.newest
def test_base_with_fewer_tokens_than_its_least_keeps_its_stage(served):
    client = served("tts-base")
    assert "not produce audio" in error_of(client.invoke(SPEECH, HELLO | noise(9) | {"max_new_tokens": 1}), 400)
    speak(client, **noise(9))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"multi_modal_data": None}, "/v1/audio/speech"),
        ({"mm_processor_kwargs": {}}, "/v1/audio/speech"),
        ({"multi_modal_data": {"audio": (np.full(9, np.inf), 24000)}}, "finite"),
        ({"prompt": "\N{CJK UNIFIED IDEOGRAPH-4E00}" * 1100}, "3,303 bytes"),
    ],
)
@pytest.mark.tier("ci")
def test_cosyvoice3_takes_only_what_its_talker_can_embed(changes, said):
    from omni_sm_serve.plugins.models.cosyvoice3 import check_prompt

    prompt = {"prompt": "Hello.", "multi_modal_data": {"audio": (np.zeros(9), 24000)}}
    check_prompt(prompt := prompt | {"mm_processor_kwargs": {"prompt_text": "Hi."}}, [], None)
    with pytest.raises(ValueError, match=said):
        check_prompt(prompt | changes, [], None)
