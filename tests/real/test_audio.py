import pytest

from tests.support.media import data_url, sound_of, wav
from tests.support.servers import error_of

SPEECH, VOICES = "/v1/audio/speech", "/v1/audio/voices"


@pytest.mark.model("speech")
def test_speech_is_a_wav(served):
    client = served("speech")
    rate, samples = sound_of(client.invoke(SPEECH, {"input": "Hello there."}).content)
    assert rate == 24000
    assert len(samples) > 2400
    assert samples.std() > 0
    assert "warm-up on" not in client.server.log.read_text()


@pytest.mark.model("speech")
def test_voice_is_uploaded_as_json_listed_used_and_deleted(served):
    client = served("speech")
    upload = {"name": "ana", "consent": "yes", "ref_text": "Hi.", "audio_sample": data_url(wav(), "audio/wav")}
    assert client.invoke(VOICES, upload).status_code == 200
    assert "ana" in client.invoke(VOICES, attributes="method=GET").json()["voices"]
    cloned, plain = (client.invoke(SPEECH, {"input": "Hello.", "seed": 1, **v}).content for v in ({"voice": "ana"}, {}))
    assert len(sound_of(cloned)[1]) > 0
    assert cloned != plain
    assert client.invoke(f"{VOICES}/ana", attributes="method=DELETE").status_code == 200
    error_of(client.invoke(SPEECH, {"input": "Hello.", "voice": "ana"}), 400)


@pytest.mark.model("audio")
def test_generated_audio_is_a_wav_of_the_length_asked_for(served):
    client = served("audio")
    body = {"input": "rain", "audio_length": 2.0, "num_inference_steps": 2, "seed": 1}
    rate, samples = sound_of(client.invoke("/v1/audio/generate", body).content)
    assert (rate, samples.shape) == (44100, (88200, 2))
    assert "ignore an adapter" in error_of(client.invoke("/v1/audio/generate", body | {"lora": "ink"}), 400)
    assert "warm-up on" not in client.server.log.read_text()
