"""Each script in examples/, run as a user runs it."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.media import b64, cut_out, distance, frames_of, pixels, png, sound_of
from tests.support.sagemaker import BUCKET, local_s3, local_sagemaker

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = ("--size", "96x64", "--steps", "2")


@pytest.fixture
def run(tmp_path):
    """`run(name, *arguments)` runs an example in `tmp_path`, and returns what it printed."""

    def run(name, *arguments):
        command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout

    return run


@pytest.fixture
def container(served):
    """`container(model)` gives the URL of that model's `serve`."""
    return lambda model: served(model).url


@pytest.fixture
def endpoint(container):
    """`endpoint(model)` puts `local` in front of that model, and gives an endpoint's name."""
    with local_s3(), contextlib.ExitStack() as stack:

        def endpoint(model):
            stack.enter_context(local_sagemaker(container(model)))
            return model

        yield endpoint


def picture(file):
    return pixels(b64(file.read_bytes()))


def check_speech(file):
    rate, samples = sound_of(file.read_bytes())
    assert rate == 24000
    assert len(samples) > 2400


def test_every_example_has_a_test_and_is_in_the_readme():
    for script in EXAMPLES.glob("*.py"):
        assert f"test_{script.stem}" in globals()
        assert script.name in (EXAMPLES / "README.md").read_text()


@pytest.mark.model("tts")
def test_tts_realtime(run, endpoint, tmp_path):
    run("tts_realtime", endpoint("tts"))
    check_speech(tmp_path / "speech.wav")


@pytest.mark.model("tts")
def test_tts_async(run, endpoint, tmp_path):
    run("tts_async", endpoint("tts"), BUCKET)
    check_speech(tmp_path / "speech.wav")


@pytest.mark.model("tts")
def test_bidi_speech_stream(run, endpoint, tmp_path):
    assert "audio.start" in run("bidi_speech_stream", endpoint("tts"))
    audio = (tmp_path / "speech.pcm").read_bytes()
    assert len(audio) > 2000
    assert not audio.startswith(b"RIFF")


@pytest.mark.model("tts")
def test_interrupt_speech(run, endpoint, tmp_path):
    before, _, after = run("interrupt_speech", endpoint("tts")).partition("input.cancelled")
    assert ("We open at nine." in before, "Sorry" in after, after.count("audio.start")) == (True, True, 1)
    assert (tmp_path / "speech.ulaw").stat().st_size > 2 * 7000


@pytest.mark.model("tts")
def test_bidi_default_path_rejected(run, endpoint):
    assert "1008" in run("bidi_default_path_rejected", endpoint("tts"))


def test_peft_lora(run, endpoint, tmp_path):
    run("peft_lora", endpoint("image"), "ink", *SMALL)
    assert distance(picture(tmp_path / "base.png"), picture(tmp_path / "adapted.png")) > 1


@pytest.mark.model("video")
def test_video_async(run, endpoint, tmp_path):
    run("video_async", endpoint("video"), BUCKET, *SMALL)
    assert frames_of((tmp_path / "video.mp4").read_bytes()).shape == (17, 64, 96, 3)


def test_openai_image(run, container, tmp_path):
    run("openai_image", container("image"), *SMALL)
    assert picture(tmp_path / "image.png").shape == (64, 96, 3)


@pytest.mark.model("klein")
def test_openai_edit(run, container, tmp_path):
    (tmp_path / "photo.png").write_bytes(png(seed=1))
    (tmp_path / "mask.png").write_bytes(cut_out((0, 0, 0)))
    run("openai_edit", container("klein"), "photo.png", "mask.png", "--size", "96x64", "--steps", "2")
    assert picture(tmp_path / "edited.png").shape == (64, 96, 3)


@pytest.mark.model("tts")
def test_openai_speech(run, container, tmp_path):
    run("openai_speech", container("tts"))
    check_speech(tmp_path / "speech.wav")


@pytest.mark.model("video")
def test_openai_video(run, container, served, tmp_path):
    run("openai_video", container("video"), "film", *SMALL)
    body = {"prompt": "waves on a beach", "size": "96x64", "num_frames": 17, "num_inference_steps": 2, "seed": 42}
    base, adapted = (served("video").invoke("/v1/videos/sync", body | lora).content for lora in ({}, {"lora": "film"}))
    assert (tmp_path / "video.mp4").read_bytes() == adapted != base
