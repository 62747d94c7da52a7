"""BAGEL's adapters through /invocations, with its two stages."""

import pytest
from safetensors.numpy import load_file, save_file

from tests.support.media import distance, image_of
from tests.support.servers import error_of

pytestmark = pytest.mark.model("bagel")

IMAGES = "/v1/images/generations"
BODY = {"prompt": "a red fox", "size": "64x64", "num_inference_steps": 2, "seed": 7}


def send(client, path=None):
    return client.invoke(IMAGES, BODY | ({"lora": {"name": "style", "path": str(path)}} if path else {}))


def test_checkpoints_names_and_the_engines_give_the_same_image(served, models):
    client, styles = served("bagel"), models / "bagel/styles"
    base = image_of(send(client))
    first, second = (image_of(send(client, styles / name)) for name in ("checkpoint-names", "engine-names"))
    assert distance(first, second) == 0 < distance(first, base)
    assert distance(image_of(send(client)), base) == 0


def test_layer_of_the_first_stage_is_refused(served, models):
    styles = models / "bagel/styles"
    tensors = load_file(styles / "checkpoint-names/adapter_model.safetensors")
    save_file({key.replace("_moe_gen", ""): value for key, value in tensors.items()}, styles / "reads.safetensors")
    assert "runs in another stage" in error_of(send(served("bagel"), styles / "reads.safetensors"), 400)
