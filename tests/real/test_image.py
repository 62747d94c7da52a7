import json
import random
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openai import OpenAI

from omni_sm_serve.engine.process import free_port
from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.gateway.warmup.bodies import samples_for
from omni_sm_serve.protocol import routes
from tests.support.media import b64, data_url, distance, image_of, pixels, png
from tests.support.servers import Client, error_of
from tests.support.weights import altered_adapter, zeroed

IMAGES = "/v1/images/generations"
BODY = {"prompt": "a red fox", "size": "96x64", "num_inference_steps": 2, "seed": 7}
ADAPTERS = ["chalk", "ink", "neon", "oil"]


@pytest.fixture
def client(served):
    return served("image")


def check_image_with_adapter(client):
    before = image_of(client.invoke(IMAGES, BODY))
    adapted = image_of(client.invoke(IMAGES, BODY | {"lora": "ink"}))
    after = image_of(client.invoke(IMAGES, BODY))
    assert before.shape == (64, 96, 3)
    assert distance(before, adapted) > 1
    assert distance(before, after) == 0


@pytest.mark.newest
def test_image_with_adapter(client):
    check_image_with_adapter(client)


@pytest.mark.tier("ci")
def test_image_with_adapter_under_middleware_and_under_uvicorn(launch, models):
    """One engine serves both: with the middleware inside it, it is also a foreign upstream for `uvicorn`."""
    port, sidecar_port = free_port(), free_port()
    engine = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(models / "image"), "--omni"]
    engine += ["--host", "127.0.0.1", "--port", str(port), "--middleware", "omni_sm_serve.SageMakerMiddleware"]
    sidecar = [sys.executable, "-m", "uvicorn", "omni_sm_serve.app:app", "--port", str(sidecar_port)]
    with (
        launch("image", {"command": engine, "port": port}, VLLM_API_KEY="k", OMNI_SM_FUSE_LORA="true") as inside,
        launch(
            "image", {"command": sidecar, "port": sidecar_port}, OMNI_SM_UPSTREAM=inside.url, VLLM_API_KEY="k"
        ) as beside,
    ):
        for server in (inside, beside):
            server.wait_until_ready(400)
            with Client(server.url) as client:
                error_of(client.invoke(IMAGES, BODY), 401)
                client.headers["Authorization"] = "Bearer k"
                check_image_with_adapter(client)
                error_of(client.post("/v1/omni/sleep"), 403)
                assert "route=" in error_of(client.invoke(None, {"prompt": "x"}), 400)
                assert "prompt" in error_of(client.invoke(IMAGES, {}), 400)
                assert client.metric("omni_sm_requests_total", route=IMAGES, status="200") >= 3
                with client.socket("/v1/realtime", additional_headers={"Authorization": "Bearer k"}) as websocket:
                    assert "not available" in websocket.recv(30)
        assert "fused into the weights" in inside.log.read_text()


def test_every_way_to_choose_gives_the_same_adapter(client, models):
    ink = image_of(client.invoke(IMAGES, BODY | {"lora": "ink"}))
    replies = [
        client.invoke(IMAGES, BODY | {"model": "ink"}),
        client.invoke(IMAGES, BODY | {"extra_body": {"lora": {"name": "ink"}}}),
        client.invoke(IMAGES, BODY | {"lora": {"name": "mine", "path": str(models / "image/adapters/ink")}}),
        client.invoke(IMAGES, BODY, attributes="adapter=ink"),
        client.invoke(IMAGES, BODY, headers={"X-Amzn-SageMaker-Adapter-Identifier": "ink"}),
    ]
    assert [distance(ink, image_of(reply)) for reply in replies] == [0] * 5
    assert distance(ink, image_of(client.invoke(IMAGES, BODY | {"lora": {"name": "ink", "scale": 0.3}}))) > 0


def test_a_callers_cache_id_cannot_fetch_another_adapters_weights(client):
    ink, oil = (image_of(client.invoke(IMAGES, BODY | {"lora": {"name": n, "int_id": 1}})) for n in ("ink", "oil"))
    assert distance(ink, oil) > 1


def test_registered_adapter_follows_its_files(client, models):
    folder = shutil.copytree(models / "image/adapters/ink", models / "image/uploads/mine")
    assert client.post("/adapters", params={"name": "mine", "src": str(folder)}).status_code == 200
    assert "mine" in [card["id"] for card in client.get("/v1/models").json()["data"]]
    for source in ("ink", "oil"):
        shutil.copy(models / f"image/adapters/{source}/adapter_model.safetensors", folder)
        mine, original = (image_of(client.invoke(IMAGES, BODY | {"lora": name})) for name in ("mine", source))
        assert distance(mine, original) == 0
    assert client.delete("/adapters/mine").status_code == 200
    assert "chalk, ink, neon, oil" in error_of(client.invoke(IMAGES, BODY | {"lora": "mine"}), 404)


def test_adapter_whose_layers_the_engine_does_not_find_is_refused(client, models):
    """Its blocks exist, so only the plugin sees the fault. The bare 0.28 engine answers 200 with the base model."""
    folder = altered_adapter(
        models / "image/adapters/ink",
        models / "image/uploads/misnamed",
        lambda weights: {key.replace(".attn.", ".attn9."): value for key, value in weights.items()},
    )
    by_request = client.invoke(IMAGES, BODY | {"lora": {"name": "misnamed", "path": str(folder)}})
    for response in (client.post("/adapters", json={"name": "misnamed", "src": str(folder)}), by_request):
        assert "no place for the tensor base_model.model.transformer.transformer_blocks.0.attn9" in error_of(
            response, 400
        )
    check_image_with_adapter(client)


def check_adapter_without_effect_is_refused_while_callers_fill_batches(client, models):
    """A batch of the sample's size changes the low bits of a result, which must not pass for the adapter's effect."""
    (sample,) = samples_for(routes.IMAGES, EngineProfile(), [], cpu=True)
    done = threading.Event()

    def call():
        while not done.wait(random.random() / 10):
            image_of(client.invoke(IMAGES, sample | {"prompt": "a cat"}))

    with ThreadPoolExecutor(12) as pool:  # more than a batch, so that some always wait inside the engine
        callers = [pool.submit(call) for _ in range(12)]
        try:
            for name in ("zero1", "zero2", "zero3"):
                folder = altered_adapter(models / "image/adapters/ink", models / "image/uploads" / name, zeroed)
                assert "has no effect" in error_of(
                    client.post("/adapters", json={"name": name, "src": str(folder)}), 400
                )
        finally:
            done.set()
    for caller in callers:
        caller.result()


def test_without_the_plugin_the_engines_own_loader_is_used_and_watched(launch, models):
    with launch("image", OMNI_SM_FUSE_LORA="false", SM_VLLM_MAX_NUM_SEQS="8") as server, Client(server.url) as client:
        server.wait_until_ready(400)
        assert "left to the engine's own loader" in server.log.read_text()
        check_image_with_adapter(client)
        assert "OMNI_SM_FUSE_LORA" in error_of(client.invoke(IMAGES, BODY | {"lora": ["ink", "oil"]}), 400)
        check_adapter_without_effect_is_refused_while_callers_fill_batches(client, models)


def test_burst_over_four_adapters_is_batched_and_each_reply_is_its_own(client):
    body = BODY | {"size": "256x256", "num_inference_steps": 8}
    solo = {name: image_of(client.invoke(IMAGES, body | {"lora": name})) for name in ADAPTERS}
    switches = client.metric("omni_sm_adapter_switches_total")
    with ThreadPoolExecutor(32) as pool:
        images = list(pool.map(lambda name: image_of(client.invoke(IMAGES, body | {"lora": name})), ADAPTERS * 8))
    assert [min(ADAPTERS, key=lambda name: distance(image, solo[name])) for image in images] == ADAPTERS * 8
    assert max(distance(image, solo[name]) for image, name in zip(images, ADAPTERS * 8, strict=True)) < 1
    assert client.metric("omni_sm_adapter_switches_total") - switches < 16  # as they arrive, about 31


def test_chat_returns_an_image_with_or_without_a_route(client):
    def chat(route, **extra):
        settings = {"height": 64, "width": 96, "num_inference_steps": 2, "seed": 7, **extra}
        response = client.invoke(
            route, {"messages": [{"role": "user", "content": "a red fox"}], "extra_body": settings}
        )
        return pixels(response.json()["choices"][0]["message"]["content"][0]["image_url"]["url"])

    base = chat("/v1/chat/completions")
    assert base.shape == (64, 96, 3)
    assert distance(base, chat(None)) == 0
    assert distance(base, chat(None, lora="ink")) > 1


def test_engine_errors_have_the_one_shape_and_do_not_fail_the_next_request(client):
    for _ in range(20):  # the engine drops the connection after this one
        assert f"route={IMAGES}" in error_of(client.invoke(None, {"prompt": "no route"}), 400)
        assert "prompt" in error_of(client.invoke(IMAGES, {"size": "64x64"}), 400)
    assert "prompt" in error_of(client.invoke(IMAGES, {"padding": ["word " * 100_000] * 20}), 400)
    error_of(client.invoke(IMAGES, BODY | {"size": "huge"}), 400)


def test_metrics_and_log(client):
    image_of(client.invoke(IMAGES, BODY, headers={"X-Amzn-SageMaker-Inference-Id": "job-17"}))
    assert client.metric("vllm_omni:requests_success_total") > 0
    assert client.metric("omni_sm_requests_total", route=IMAGES, status="200") > 0
    text = client.server.log.read_text()
    lines = [json.loads(line) for line in text.splitlines() if line.startswith('{"time"')]
    assert [line["route"] for line in lines if line.get("id") == "job-17"] == [IMAGES]
    assert "\x1b" not in text
    assert "warm-up on" not in text
    profile = next(line["engine"] for line in lines if "engine" in line)
    assert (profile["kind"], profile["main_route"], profile["batch_size"]) == ("diffusion", IMAGES, 8)


@pytest.mark.model("edit")
def test_edit_from_json_and_from_the_openai_sdk(served):
    client = served("edit")
    body = {"prompt": "make it blue", "size": "64x64", "num_inference_steps": 2, "seed": 7}
    first, second = (
        image_of(client.invoke("/v1/images/edits", body | {"image": data_url(png(seed=s))})) for s in (1, 2)
    )
    assert first.shape == (64, 64, 3)
    assert distance(first, second) > 0
    assert np.array_equal(first, image_of(client.invoke("/v1/images/edits", body | {"image": [b64(png(seed=1))]})))
    adapted = image_of(client.invoke("/v1/images/edits", body | {"image": b64(png(seed=1)), "lora": "sketch"}))
    assert distance(first, adapted) > 1
    with OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0) as sdk:
        extra = {"num_inference_steps": 2, "seed": 7, "lora": {"name": "sketch"}}
        reply = sdk.images.edit(image=png(seed=1), prompt="make it blue", size="64x64", extra_body=extra)
    assert distance(adapted, pixels(reply.data[0].b64_json)) == 0
    assert "warm-up on" not in client.server.log.read_text()
