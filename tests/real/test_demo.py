import subprocess
import sys

import httpx
import pytest
from PIL import Image


@pytest.mark.tier("full")
def test_demo_saves_an_image_with_and_without_an_adapter_and_stays_with_a_playground(models, tmp_path):
    (tmp_path / "models").symlink_to(models)
    command, said = [sys.executable, "-m", "omni_sm_serve", "demo", "--stay", "--out", tmp_path], ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            while "Ctrl-C" not in said and (line := demo.stdout.readline()):
                said += line
            url, _, key = said.partition("Playground: ")[2].split()[0].partition("#key=")
            with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, trust_env=False) as playground:
                assert "<form" in playground.get("/").text
                assert "ink" in [card["id"] for card in playground.get("/v1/models").json()["data"]]
        finally:
            demo.terminate()
    assert demo.returncode == 0
    base, adapted = (Image.open(tmp_path / name) for name in ("image.png", "image-chalk.png"))
    assert base.size == adapted.size == (256, 256)
    assert base.tobytes() != adapted.tobytes()
    assert all(words in said for words in ("curl -sS", "loading", "noise"))
