"""What `package` has put in S3, downloaded as SageMaker would, serves with the settings that `package` prints."""

import shlex
import shutil

import pytest
from typer.testing import CliRunner

from omni_sm_serve.cli import app
from tests.support.media import data_url, distance, image_of, sound_of, wav
from tests.support.sagemaker import BUCKET, local_s3
from tests.support.servers import Client

IMAGES = "/v1/images/generations"
BODY = {"prompt": "a red fox", "size": "96x64", "num_inference_steps": 2, "seed": 7}


@pytest.fixture
def packaged(tmp_path):
    """`packaged(folder, *options)` gives the settings that serve the artifact, from a folder called `model`."""

    def packaged(folder, *options):
        with local_s3() as s3:
            command = ["package", str(folder), f"s3://{BUCKET}/{folder.name}/model", *options]
            words = shlex.split(CliRunner().invoke(app, command, catch_exceptions=False).stdout.splitlines()[-1])
            for key in (item["Key"] for item in s3.list_objects_v2(Bucket=BUCKET, Prefix=folder.name)["Contents"]):
                file = tmp_path / key.partition("/")[2]
                file.parent.mkdir(parents=True, exist_ok=True)
                s3.download_file(BUCKET, key, file)
        return {"OMNI_SM_MODEL_DIR": str(tmp_path / "model"), **dict(word.split("=") for word in words if "=" in word)}

    return packaged


def test_pipeline_serves_with_its_adapter_and_under_its_name(models, launch, packaged, tmp_path):
    source = shutil.copytree(models / "image", tmp_path / "stable-diffusion-3.5-large-turbo")
    adapters = (source / "adapters").rename(tmp_path / "adapters")
    weights = source / "transformer/diffusion_pytorch_model.safetensors"
    for copy in ("sd3.5_large_turbo.safetensors", "transformer/diffusion_pytorch_model.fp16.safetensors"):
        shutil.copy(weights, source / copy)
    settings = packaged(source, "--adapter", f"pen={adapters / 'ink'}")
    assert not [*(tmp_path / "model").glob("*.safetensors"), *(tmp_path / "model").rglob("*fp16*")]
    with launch("image", **settings) as server, Client(server.url) as client:
        server.wait_until_ready(550)
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == [source.name, "pen"]
        plain, inked = (image_of(client.invoke(IMAGES, BODY | more)) for more in ({}, {"lora": "pen"}))
        assert distance(plain, inked) > 1
        usual, four = (image_of(client.invoke(IMAGES, BODY | {"num_inference_steps": steps})) for steps in (None, 4))
        assert distance(usual, four) == 0


def test_model_that_the_engine_knows_by_its_folder_serves(models, launch, packaged):
    with launch("cosyvoice3", **packaged(models / "cosyvoice3")) as server, Client(server.url) as client:
        server.wait_until_ready(550)
        body = {"input": "Hello there.", "ref_audio": data_url(wav(2), "audio/wav"), "ref_text": "Hi.", "seed": 1}
        assert len(sound_of(client.invoke("/v1/audio/speech", body).content)[1]) > 0
