import os
import subprocess
import sys

import httpx
import pytest
from PIL import Image

from omni_sm_serve.engine.process import free_port

pytestmark = pytest.mark.tier("full")
DEMO = [sys.executable, "-m", "omni_sm_serve", "demo"]


def test_demo_saves_an_image_with_and_without_an_adapter_and_stays_with_a_playground(models, tmp_path):
    (tmp_path / "models").symlink_to(models)
    command, said = [*DEMO, "--playground-port", str(port := free_port()), "--out", tmp_path], ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            while "Ctrl-C" not in said and (line := demo.stdout.readline()):
                said += line
            url, _, key = said.partition("Playground: ")[2].split()[0].partition("#key=")
            headers = {"Authorization": f"Bearer {key}"}
            with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as playground:
                assert (playground.base_url.port, "<form" in playground.get("/").text) == (port, True)
                assert playground.post("/v1/images/generations", json={"prompt": "a"}).json()["size"] == "256x256"
        finally:
            demo.terminate()
    assert demo.returncode == 0
    base, adapted = (Image.open(tmp_path / name) for name in ("image.png", "image-chalk.png"))
    assert base.size == adapted.size == (256, 256)
    assert base.tobytes() != adapted.tobytes()
    assert all(words in said for words in ("omni-sm-serve invoke", "loading", "noise"))


@pytest.mark.parametrize(("name", "file"), [("edit", "edit.png"), ("image-to-video", "image-to-video.mp4")])
def test_demo_gives_a_model_the_image_that_it_needs(models, tmp_path, name, file):
    (tmp_path / "models").symlink_to(models)
    assert "@" in subprocess.run([*DEMO, name, "--out", tmp_path], capture_output=True, text=True, check=True).stdout
    assert (tmp_path / file).stat().st_size > 1000


def test_demo_runs_a_given_model_without_a_gpu_and_clones_where_it_has_no_voices(models, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "OMNI_SM_CPU"}
    command = [*DEMO, "--model", models / "tts-base", "--out", tmp_path]
    said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    assert ("runs on the CPU" in said, "ref_audio=@" in said) == (True, True)
    assert (tmp_path / "speech.wav").read_bytes().startswith(b"RIFF")
