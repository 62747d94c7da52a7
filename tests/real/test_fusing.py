"""Other tools' files and stacks through /invocations. tests/plugin has the whole matrix."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from omni_sm_serve.plugin_api import PLACE_PATH
from tests.support.adapters import write_safetensors
from tests.support.media import distance, image_of, pixels
from tests.support.servers import Client, error_of

pytestmark = pytest.mark.newest

IMAGES = "/v1/images/generations"
BODY = {"prompt": "a red fox", "size": "64x64", "num_inference_steps": 2, "seed": 7}
STACK = [{"name": "kohya", "scale": 0.7}, "diffusers-bare", {"name": "kohya-dora", "scale": 0.5}]

# In a process of its own, which gives torch's memory back.
PREPARE = """
import sys
from pathlib import Path
from tests.support import zoo
model, out = map(Path, sys.argv[1:])
zoo.Maker("klein", model, out / "klein").all()
changes = out / "klein/changes"
scales = {"kohya": 0.7, "diffusers-bare": 1, "kohya-dora": 0.5}
zoo.merge(model, out / "merged", [(changes / f"{case}.safetensors", scale) for case, scale in scales.items()])
zoo.merge(model, out / "model", [])
"""


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fusing")
    subprocess.run([sys.executable, "-c", PREPARE, models / "klein", folder], check=True, cwd=Path(__file__).parents[2])
    adapters = folder / "model/adapters"
    shutil.copytree(folder / "klein/adapters/kohya", adapters / "kohya")
    shutil.copy(folder / "klein/adapters/diffusers-bare.safetensors", adapters)
    shutil.copy(folder / "klein/adapters/kohya-dora.safetensors", adapters)
    write_safetensors(adapters / "oft.safetensors", {"lora_unet_single_blocks_0_linear1.oft_blocks": [2, 2]})
    return folder


@pytest.fixture(scope="module")
def clients(launch, folder):
    with (
        launch("klein", OMNI_SM_MODEL_DIR=str(folder / "model"), VLLM_API_KEY="k") as adapted,
        launch("klein", OMNI_SM_MODEL_DIR=str(folder / "merged"), OMNI_SM_FUSE_LORA="false") as merged,
        Client(adapted.url) as first,
        Client(merged.url) as second,
    ):
        adapted.wait_until_ready(400)
        merged.wait_until_ready(400)
        first.headers["Authorization"], first.server = "Bearer k", adapted
        yield first, second


def test_stack_equals_a_model_with_its_members_merged_in(clients):
    client, merged = clients
    expected, base = (image_of(server.invoke(IMAGES, BODY)) for server in (merged, client))
    assert distance(expected, base) > 0.5
    assert distance(expected, image_of(client.invoke(IMAGES, BODY | {"lora": STACK}))) < 0.01
    assert distance(base, image_of(client.invoke(IMAGES, BODY))) == 0
    assert "Adapters are fused into the weights." in client.server.log.read_text()


def test_stack_on_chat(clients):
    def chat(client, **more):
        settings = {"height": 64, "width": 64, "num_inference_steps": 2, "seed": 7, **more}
        body = {"messages": [{"role": "user", "content": "a red fox"}], "extra_body": settings}
        reply = client.invoke("/v1/chat/completions", body).json()
        return pixels(reply["choices"][0]["message"]["content"][0]["image_url"]["url"])

    assert distance(chat(clients[0], lora=STACK), chat(clients[1])) < 0.01


def test_new_adapter_is_registered_without_a_render(clients, folder):
    client = clients[0]
    source = shutil.copytree(folder / "klein/adapters/peft-all-linear", folder / "model/later")
    image_of(client.invoke(IMAGES, BODY))
    renders = client.metric("vllm_omni:requests_success_total")
    assert client.post("/adapters", json={"name": "later", "src": str(source)}).status_code == 200
    assert client.metric("vllm_omni:requests_success_total") == renders > 0


def test_broken_file_in_adapters_is_named_and_the_server_runs(clients):
    assert "OFT" in error_of(clients[0].invoke(IMAGES, BODY | {"lora": ["kohya", "oft"]}), 400)
    lines = [json.loads(line) for line in clients[0].server.log.read_text().splitlines() if line.startswith('{"time"')]
    assert [line["level"] for line in lines if "OFT" in line["message"]] == ["WARNING"]


def test_placing_is_closed_to_callers(clients):
    client = clients[0]
    error_of(client.post(PLACE_PATH, json=["/x", 1]), 403)
    port = client.server.log.read_text().partition("--port ")[2].split()[0]
    with Client(f"http://127.0.0.1:{port}") as engine:
        assert engine.post(PLACE_PATH, json=["/x", 1]).status_code == 401
