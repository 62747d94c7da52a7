import subprocess
import sys

from PIL import Image


def test_demo_saves_an_image_with_and_without_an_adapter(models, tmp_path):
    (tmp_path / "models").symlink_to(models)
    demo = subprocess.run(
        [sys.executable, "-m", "omni_sm_serve", "demo", "--out", tmp_path], capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    base, adapted = (Image.open(tmp_path / name) for name in ("image.png", "image-chalk.png"))
    assert base.size == adapted.size == (256, 256)
    assert base.tobytes() != adapted.tobytes()
    assert all(said in demo.stdout for said in ("curl -sS", "loading", "noise"))
