"""SM_VLLM_LORA_BACKEND=distill through /invocations. tests/plugin compares it with merged weights."""

import pytest

from tests.support.media import distance, image_of
from tests.support.servers import Client
from tests.support.tiers import on

IMAGES = "/v1/images/generations"
BODY = {"prompt": "a red fox", "size": "64x64", "num_inference_steps": 2, "seed": 7}


def settings(model):
    return {"SM_VLLM_LORA_BACKEND": "distill", "SM_VLLM_LORA_PATH": str(model / "adapters/toolkit.safetensors")}


@pytest.mark.parametrize("model", [on("z-image")])
def test_is_under_every_request_at_its_scale(served, launch, models, model):
    def render(client, *stack):
        return image_of(client.invoke(IMAGES, BODY | {"lora": [*stack]}))

    toolkit, plain = {"name": "toolkit", "scale": 0.5}, served(model)
    base, alone, both = render(plain), render(plain, toolkit), render(plain, toolkit, "ink")
    with launch(model, **settings(models / model), SM_VLLM_LORA_SCALE="0.5") as server, Client(server.url) as client:
        server.wait_until_ready(550)
        assert distance(render(client), alone) < distance(base, alone) / 20
        assert distance(render(client, "ink"), both) < distance(alone, both) / 20


def test_stops_start_up_where_it_would_be_ignored(launch, models):
    with launch("z-image", **settings(models / "z-image"), OMNI_SM_FUSE_LORA="false") as server:
        assert server.process.wait(550) == 1
        assert "the engine would ignore it on ZImagePipeline" in server.last_message()
