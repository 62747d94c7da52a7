"""The caller's side, through the local SageMaker and straight to the container, on the real engine."""

import subprocess
import sys

import pytest

from omni_sm_serve.aws import Client
from omni_sm_serve.errors import InvocationError
from tests.support.media import frames_of, png, sound_of
from tests.support.sagemaker import BUCKET, local_s3, local_sagemaker

SPEECH = "/v1/audio/speech"


@pytest.fixture(scope="module", autouse=True)
def s3():
    with local_s3() as client:
        yield client


def run(*arguments):
    command = [sys.executable, "-m", "omni_sm_serve", "invoke", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.parametrize("through_sagemaker", [False, True])
@pytest.mark.model("tts")
def test_speech_is_playable_in_all_four_modes(served, through_sagemaker):
    url, body = served("tts").url, {"input": "Hello there.", "seed": 1}
    with local_sagemaker(url):
        client = Client("speech" if through_sagemaker else url, timeout=120)
        results = [call(SPEECH, body) for call in (client.invoke, client.invoke_stream, client.invoke_async)]
        results.append(client.converse(f"{SPEECH}/stream", {"input": "Hello there."}))
    for result in results:
        (sound,) = result.media
        rate, samples = sound_of(sound.data)
        assert (sound.content_type, rate) == ("audio/wav", 24000)
        assert len(samples) > 2400
        assert samples.std() > 0


@pytest.mark.model("tts")
def test_command_saves_speech_from_a_bidirectional_stream(served, tmp_path):
    with local_sagemaker(served("tts").url):
        run("speech", f"{SPEECH}/stream", "input=Hello there.", "--out", tmp_path / "hello")
    assert len(sound_of((tmp_path / "hello.wav").read_bytes())[1]) > 2400


@pytest.mark.model("tts")
def test_engine_refusal_is_shown_in_its_own_words(served):
    with local_sagemaker(served("tts").url), pytest.raises(InvocationError, match="nobody") as caught:
        Client("speech").invoke(SPEECH, {"input": "Hello.", "voice": "nobody"})
    assert caught.value.status == 400


@pytest.mark.model("image-to-video")
def test_command_saves_an_async_video_made_from_an_attached_image(served, tmp_path):
    (tmp_path / "first.png").write_bytes(png(256, 256))  # too large to travel inline
    fields = ["prompt=waves", "size=64x64", "num_frames:=5", "num_inference_steps:=2"]
    options = ["--mode", "async", "--s3-input", f"s3://{BUCKET}/in", "--out", tmp_path / "waves.mp4"]
    with local_sagemaker(served("image-to-video").url):
        done = run("video", "/v1/videos/sync", *fields, f"input_reference=@{tmp_path}/first.png", *options)
    assert f"Waiting for s3://{BUCKET}/" in done.stderr
    assert frames_of((tmp_path / "waves.mp4").read_bytes()).shape == (5, 64, 64, 3)
