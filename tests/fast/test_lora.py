import json
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from starlette.responses import JSONResponse

from omni_sm_serve.errors import StartupError
from tests.support.adapters import write_adapter, write_safetensors
from tests.support.fake_engine import AUTOREGRESSIVE, DIFFUSION, FUSED
from tests.support.servers import error_of, wait_until

IMAGES, CHAT, SYNC = "/v1/images/generations", "/v1/chat/completions", "/v1/videos/sync"
HEADER = "X-Amzn-SageMaker-Adapter-Identifier"


@pytest.fixture
def client(start):
    return start(SM_VLLM_ENABLE_LORA="true")


def test_every_spelling_on_every_route_gives_the_engine_its_own_form(client, engine, model_dir):
    path = str(model_dir / "adapters/ink")
    spellings = [
        ({"body": {"lora": "ink"}}, 1),
        ({"body": {"lora": {"name": "ink", "scale": 0.7}}}, 0.7),
        ({"body": {"lora": '{"lora_name": "ink", "lora_scale": 0}'}}, 0),
        ({"body": {"lora": {"adapter": "ink", "local_path": path, "int_id": 5, "lora_int_id": 5}}}, 1),
        ({"body": {"model": "ink"}}, 1),
        ({"body": {"extra_body": {"lora": "ink"}}}, 1),
        ({"body": {"extra_body": {"model": "ink"}}}, 1),
        ({"body": {}, "attributes": "adapter=ink;adapter_scale=0.5"}, 0.5),
        ({"body": {"model": "ink", "lora": "ink"}, "headers": {HEADER: "ink"}}, 1),
    ]
    for route in (IMAGES, "/v1/images/edits", "/v1/videos", SYNC, CHAT, f"{CHAT}/batch"):
        for request, scale in spellings:
            assert client.invoke(route, **request).status_code == 200
            assert engine.last.lora | {"int_id": 0} == {"name": "ink", "path": path, "scale": scale, "int_id": 0}
            assert "model" not in engine.last.fields
            assert "lora" not in engine.last.fields.get("extra_body", {})
    assert len({seen.lora["int_id"] for seen in engine.seen} - {5}) == 1


def test_bad_choices_never_reach_the_engine(client, engine, model_dir, tmp_path):
    outside = write_adapter(tmp_path / "outside")
    (model_dir / "link").symlink_to(outside)
    ink = str(model_dir / "adapters/ink")
    cases = [
        ({"lora": "inc"}, 404, "ink, oil"),
        ({"model": "inc"}, 404, "base. Known adapters: ink, oil"),
        ({"lora": "ink", "model": "oil"}, 400, "two adapters"),
        ({"lora": "ink", "extra_body": {"lora": "oil"}}, 400, "two adapters"),
        ({"lora": {"name": "oil", "path": ink}}, 400, "two adapters"),
        ({"lora": {"name": "ink", "scale": 1, "lora_scale": 2}}, 400, "several scales"),
        ({"lora": {"name": "ink", "scale": "nan"}}, 400, "number"),
        ({"lora": {"scale": 0.5}}, 400, "no adapter"),
        *(({"lora": value}, 400, "must name") for value in ([7], 7, {}, {"nmae": "ink"}, {"name": 7})),
        *(({key: "ink"}, 400, f"ignore '{key}'") for key in ("adapter", "lora_name", "lora_path")),
        ({"extra_body": {"loras": ["ink"]}}, 400, "ignore 'loras'"),
        ({"lora": "ink", "lora_scale": 0}, 400, "ignore 'lora_scale'"),
        ({"lora": {"name": "ink", "weight": 0.3}}, 400, "ignore 'weight'"),
        ({"extra_params": {"lora_name": "ink"}}, 400, "ignore 'lora_name'"),
        ({"lora": "ink", "loras": ["ink", "oil"]}, 400, "ignore 'loras'"),
        ({"lora": {"name": "ink", "loras": ["oil"]}}, 400, "ignore 'loras'"),
        ({"extra_body": '{"lora_name": "ink"}'}, 400, "JSON text"),
        ({"lora": "ink", "adapter": "oil"}, 400, "ignore 'adapter'"),
        ({"lora": "ink", "extra_args": {"lora_scale": "half"}}, 400, "ignore 'lora_scale'"),
        ({"lora": {"name": "ink", "scale": 1}, "lora_scale": 0.3}, 400, "ignore 'lora_scale'"),
        ({"lora": {"name": "x", "path": str(outside)}}, 403, "OMNI_SM_LORA_DIRS"),
        ({"lora": {"name": "x", "path": str(model_dir / "link")}}, 403, "OMNI_SM_LORA_DIRS"),
        ({"lora": {"name": "x", "path": ink, "local_path": str(outside)}}, 403, "OMNI_SM_LORA_DIRS"),
        ({"lora": {"name": "x", "path": "someone/adapter"}}, 403, "OMNI_SM_LORA_DIRS"),
        ({"lora": {"name": "x", "path": str(model_dir / "missing")}}, 400, "not a directory"),
    ]
    for body, status, hint in cases:
        assert hint in error_of(client.invoke(CHAT, body), status)
    assert "two adapters" in error_of(client.invoke(SYNC, data={"lora": ["ink", "oil"]}), 400)
    assert "query string" in error_of(client.invoke(f"{IMAGES}?adapter=ink", {}), 400)
    assert "adapter=ink" in error_of(client.invoke(IMAGES, {}, attributes="adapter:ink"), 400)
    for stray in ("lora=oil,lora=ink", "lora=oil,lora=", "adapter_name=oil", "lora_scale=0.3"):
        assert "adapter=ink" in error_of(client.invoke(IMAGES, {"lora": "ink"}, attributes=stray), 400)
    assert "ignore 'adapter'" in error_of(client.invoke("/v1/audio/speech", {"adapter": "ink"}), 400)
    assert "JSON text" in error_of(client.invoke(IMAGES, {"extra_body": '{"lora": "ink"}'}), 400)
    assert "route=" in error_of(client.invoke(None, {"prompt": "x"}, attributes="adapter=ink"), 400)
    for route in ("/v1/audio/speech", "/v1/audio/speech/batch", "/v1/audio/generate", "/v1/completions", None):
        for request in ({"body": {"model": "ink"}}, {"body": {"lora": "ink"}}, {"headers": {HEADER: "ink"}}):
            assert "ignore an adapter" in error_of(client.invoke(route, **request), 400)
    assert engine.seen == []


def test_stray_name_beside_a_path_must_be_that_folders(client, model_dir):
    path = str(model_dir / "adapters/ink")
    assert client.invoke(IMAGES, {"lora": {"path": path, "adapter_name": "ink"}}).status_code == 200
    assert "'adapter_name'" in error_of(client.invoke(IMAGES, {"lora": {"path": path, "adapter_name": "oil"}}), 400)


def test_stray_keys_pass_where_ignoring_them_changes_nothing(client, engine):
    body = {"lora": {"name": "ink", "scale": 0.3, "weight": 0.3}, "lora_name": "ink", "lora_scale": 0.3}
    assert client.invoke(IMAGES, body, attributes="lora=ink").status_code == 200
    assert (engine.last.lora["name"], engine.last.lora["scale"]) == ("ink", 0.3)
    assert client.invoke(IMAGES, {"adapter": None, "loras": [], "lora_scale": 1}).status_code == 200
    assert client.invoke(IMAGES, {"lora": "ink", "loras": [{"name": "ink"}]}).status_code == 200
    assert client.invoke(IMAGES, {"adapter": False, "loras": {}}).status_code == 200
    assert client.invoke(IMAGES, {"lora": {"name": "ink", "weight": 1}, "lora_scale": "1.0"}).status_code == 200


def test_stray_name_does_not_get_the_default_adapter(start, model_dir):
    client = start(SM_VLLM_LORA_PATH=str(model_dir / "adapters/oil"))
    assert "'lora_name'" in error_of(client.invoke(IMAGES, {"lora": {"scale": 0.5}, "lora_name": "ink"}), 400)


def test_stray_keys_that_may_mean_something_else_reach_the_engine(start, engine):
    client = start(OMNI_SM_EXTRA_ROUTES="/v1/load_lora_adapter")
    for route, body in [
        (CHAT, {"adapter": "langchain"}),
        (CHAT, {"extra_body": '{"adapter": "langchain"}'}),
        (CHAT, {"session": '{"client": "lora"}'}),
        ("/v1/load_lora_adapter", {"lora_name": "a", "items": ['{"lora_name": "b"}']}),
    ]:
        client.invoke(route, body)
        assert engine.last.fields == body
    assert "JSON text" in error_of(client.invoke("/v1/load_lora_adapter", {"extra_body": '{"lora": "ink"}'}), 400)


def test_extra_body_in_a_form_counts(client, engine):
    for data in ({"extra_body": '{"lora": "ink"}'}, {"extra_body[lora]": "ink"}, {"extra_body[lora][name]": "ink"}):
        client.invoke(SYNC, data=data)
        assert engine.seen.pop().lora["name"] == "ink"


def test_polling_a_job_through_an_adapters_component_is_no_choice(client):
    assert client.invoke("/v1/videos/job", headers={HEADER: "ink"}).status_code == 200


def test_lora_off(start, engine, model_dir):
    client = start()
    for body in ({"lora": "ink"}, {"model": "ink"}, {"lora": {"name": "x", "path": str(model_dir / "adapters/ink")}}):
        assert "SM_VLLM_ENABLE_LORA" in error_of(client.invoke(CHAT, body), 400)
    assert client.invoke(CHAT, {"model": "anything", "lora": None}).status_code == 200
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["base"]


def test_sources_of_adapters(start, engine, tmp_path):
    listed, rooted = write_adapter(tmp_path / "listed"), write_adapter(tmp_path / "root/one")
    client = start(
        SM_VLLM_ENABLE_LORA="true",
        SM_VLLM_LORA_MODULES=f"pen={listed} hub=org/style",
        OMNI_SM_LORA_DIRS=str(rooted.parent),
    )
    cards = client.invoke("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [
        ("base", None),
        *((n, "base") for n in ("ink", "oil", "pen", "hub")),
    ]
    for lora, path in [("pen", listed), ("hub", "org/style"), ({"name": "x", "path": str(rooted)}, rooted)]:
        client.invoke(IMAGES, {"lora": lora})
        assert engine.last.lora["path"] == str(path)


def test_changed_weights_get_a_new_id_and_are_checked_again(client, engine, model_dir):
    weights = model_dir / "adapters/ink/adapter_model.safetensors"
    client.invoke(IMAGES, {"lora": "ink"})
    os.utime(weights, (1, 1))
    client.invoke(IMAGES, {"lora": "ink"})
    assert engine.seen[0].lora["int_id"] != engine.seen[1].lora["int_id"]
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "copy it again" in error_of(client.invoke(IMAGES, {"lora": "ink"}), 400)


def test_stalled_disk_holds_up_only_the_requests_that_need_it(client, engine, monkeypatch):
    stalled, released = threading.Event(), threading.Event()
    stat = os.stat

    def slow_stat(path, **options):
        if "adapters/ink" in str(path):
            stalled.set()
            assert released.wait(30)
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", slow_stat)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.invoke, IMAGES, {"lora": "ink"})
        assert stalled.wait(10)
        others = [client.get("/ping"), client.invoke(IMAGES, {}), client.invoke(IMAGES, {"lora": "oil"})]
        assert not waiting.done()
        released.set()
    assert [reply.status_code for reply in (*others, waiting.result())] == [200] * 4


BREAKAGES = {
    "no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "not JSON": lambda folder: (folder / "adapter_config.json").write_text("{"),
    "lacks lora_alpha": lambda folder: (folder / "adapter_config.json").write_text('{"r": 4}'),
    "1 to 512": lambda folder: write_adapter(folder, r=1024),
    "use_dora": lambda folder: write_adapter(folder, use_dora=True),
    "to_q a strength of its own": lambda folder: write_adapter(folder, alpha_pattern={"to_q": 64}),
    "0.attn.to_q a strength": lambda folder: write_adapter(folder, rank_pattern={r"attn\.to_[qk]": 2}),
    "attn.to_q a strength": lambda folder: write_adapter(
        folder, alpha_pattern={"to_q": 16, "transformer.transformer_blocks.0.attn.to_q": 4}
    ),
    "to_out a strength": lambda folder: write_adapter(
        folder, layer="transformer_blocks.0.attn.to_out", alpha_pattern={"to_out.0": 32}
    ),
    "net_0.proj a strength": lambda folder: write_adapter(
        folder, layer="transformer_blocks.0.ffn.net_0.proj", alpha_pattern={r"net\.0\.proj": 32}
    ),
    "map patterns": lambda folder: write_adapter(folder, rank_pattern={"(": 2}),
    "ffn.net.0 to ffn.net_0": lambda folder: write_adapter(folder, layer="transformer_blocks.0.ffn.net.0.proj"),
    "ff.net.0 to ff.geglu": lambda folder: write_adapter(
        folder, layer="mid_block.attentions.x.transformer_blocks.0.ff.net.0.proj"
    ),
    "positive numbers": lambda folder: write_adapter(folder, rank_pattern=["to_q"]),
    "4x4 there and 8x8 here": lambda folder: write_adapter(folder, width=4),
    "no adapter_model.safetensors": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "Git LFS": lambda folder: (folder / "adapter_model.safetensors").write_text("version 1\noid sha256:0"),
    "'a.lora_up.weight'": lambda folder: write_safetensors(
        folder / "adapter_model.safetensors", {"a.lora_up.weight": [2, 2], "a.lora_down.weight": [2, 2]}
    ),
    "a is a convolution": lambda folder: write_safetensors(
        folder / "adapter_model.safetensors", {"a.lora_A.weight": [2, 4, 2, 2], "a.lora_B.weight": [8, 2, 1, 1]}
    ),
    "plain UTF-8": lambda folder: (file := folder / "adapter_config.json").write_text(file.read_text(), "utf-8-sig"),
    "same rank": lambda folder: write_safetensors(folder / "adapter_model.safetensors", {"a.lora_A.weight": [2, 2]}),
    "no block blocks.0": lambda folder: write_adapter(folder, layer="blocks.0.attn1.to_q"),
    "no block transformer_blocks.2": lambda folder: write_adapter(folder, layer="transformer_blocks.2.attn.to_q"),
}


@pytest.mark.parametrize("reason", BREAKAGES)
def test_what_the_engines_own_loader_cannot_take_stops_start_up_and_fails_registration(
    start, client, model_dir, reason
):
    """At once if the plugin could not take it either, and else when the engine has reported that there is none."""
    BREAKAGES[reason](folder := write_adapter(model_dir / "adapters/broken"))
    try:
        failing = start(ready=False, SM_VLLM_ENABLE_LORA="true")
        message = wait_until(lambda: (text := failing.get("/ping").text).count("failed:") and text)
    except StartupError as error:
        message = str(error)
    assert re.search(f"'broken'.*{reason}", message)
    assert reason in error_of(client.post("/adapters", json={"name": "new", "src": str(folder)}), 400)


def test_top_level_layer_that_the_engine_would_take_for_others_is_refused(start, model_dir):
    shapes = {"proj_out.weight": [8, 8], "single_transformer_blocks.0.proj_out.weight": [8, 8]}
    write_safetensors(model_dir / "transformer/more.safetensors", shapes)
    folder = write_adapter(model_dir / "last")
    tensors = {"base_model.model.proj_out.lora_A.weight": [4, 8], "base_model.model.proj_out.lora_B.weight": [8, 4]}
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    response = start(SM_VLLM_ENABLE_LORA="true").invoke(IMAGES, {"lora": {"path": str(folder)}})
    assert "weights of proj_out to single_transformer_blocks.0.proj_out" in error_of(response, 400)


@pytest.mark.parametrize("spoil", [shutil.rmtree, write_adapter])
def test_files_that_change_while_a_request_waits_give_an_error(client, engine, model_dir, spoil):
    engine.gate.clear()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.invoke, IMAGES, {"lora": "ink"})
        wait_until(lambda: engine.seen)
        spoil(model_dir / "adapters/ink")
        engine.gate.set()
    assert "'ink' changed while the request waited" in error_of(waiting.result(), 409)


def test_sound_adapters_that_look_odd_are_taken(start, model_dir):
    write_adapter(model_dir / "adapters/ink", rank_pattern={"attn.to_q": 2, "unused": 1}, alpha_pattern={"to_q": 2})
    write_adapter(model_dir / "adapters/oil", layer="transformer_blocks.0.ff.net.0.proj", alpha_pattern={"net.2": 32})
    layer = "transformer_blocks.0.ff.net.2"
    write_adapter(model_dir / "adapters/wax", layer=layer, rank_pattern={layer: 2}, alpha_pattern={"ff.net.2": 2})
    for dtype, shape in [("U8", [8, 4]), ("BF16", [16, 1])]:  # the model's weights are packed
        file = model_dir / "transformer/diffusion_pytorch_model.safetensors"
        write_safetensors(file, {"transformer_blocks.0.attn.to_q.weight": shape}, dtype)
        assert start(SM_VLLM_ENABLE_LORA="true").invoke(IMAGES, {"lora": "ink"}).status_code == 200


def test_default_adapter_cannot_be_removed(start, model_dir):
    client = start(SM_VLLM_ENABLE_LORA="true", SM_VLLM_LORA_PATH=str(model_dir / "adapters/oil"))
    assert "SM_VLLM_LORA_PATH" in error_of(client.delete("/adapters/oil"), 400)


def test_registering_and_removing(client, engine, model_dir, tmp_path):
    source = str(write_adapter(model_dir / "later"))
    assert client.post("/adapters", json={"name": "a", "src": source, "pin": False}).status_code == 200
    for _ in range(2):
        assert client.post("/adapters", params={"name": "b", "src": source}).status_code == 200
    client.invoke(IMAGES, {}, headers={HEADER: "b"})
    assert engine.last.lora["path"] == source
    assert "Delete it first" in error_of(client.post("/adapters", json={"name": "ink", "src": source}), 400)
    error_of(client.post("/adapters", json={"name": "c"}), 400)
    error_of(client.post("/adapters", json={"name": "base", "src": source}), 400)
    error_of(client.post("/adapters", json={"name": "c", "src": str(write_adapter(tmp_path / "outside"))}), 403)
    assert client.delete("/adapters/b").status_code == 200
    error_of(client.delete("/adapters/b"), 404)
    error_of(client.invoke(IMAGES, {"lora": "b"}), 404)


@pytest.mark.parametrize("given_by", ["variable", "engine flag"])
def test_default_adapter_stays_on(start, engine, model_dir, given_by):
    path = str(model_dir / "adapters/oil")
    if given_by == "variable":
        client = start(SM_VLLM_LORA_PATH=path, SM_VLLM_LORA_SCALE="0.8")
    else:
        engine.profile = replace(DIFFUSION, lora_path=path, lora_scale=0.8)
        client = start()
    for body in ({}, {"model": "base"}, {"lora": {"scale": 0}}):
        client.invoke(IMAGES, body)
    assert [(seen.lora["path"], seen.lora["scale"]) for seen in engine.seen] == [(path, 0.8), (path, 0.8), (path, 0)]
    assert client.invoke("/v1/audio/voices", {"name": "x"}).status_code == 200


def test_distill_backend_takes_other_adapters_and_is_no_default(start, engine):
    engine.profile = replace(FUSED, lora_backend="distill", lora_path="/fused.safetensors")
    client = start(SM_VLLM_ENABLE_LORA="true")
    client.invoke(IMAGES, {"lora": "ink"})
    assert engine.last.lora["name"] == "ink"
    client.invoke(IMAGES, {})
    assert engine.last.fields == {}


def test_distill_backend_stops_start_up_of_an_autoregressive_model(start, engine):
    engine.profile = replace(AUTOREGRESSIVE, lora_backend="distill", lora_path="/fused.safetensors")
    client = start(ready=False)
    wait_until(lambda: "distill cannot be used" in client.get("/ping").text)


def test_distill_backend_refuses_other_adapters_without_the_plugin(start, engine):
    engine.profile = replace(DIFFUSION, lora_backend="distill", lora_path="/fused.safetensors")
    client = start(SM_VLLM_ENABLE_LORA="true")
    assert "distill" in error_of(client.invoke(IMAGES, {"lora": "ink"}), 400)
    client.invoke(IMAGES, {})
    assert engine.last.fields == {}


def test_autoregressive_model_gets_the_name_if_the_engine_has_loaded_it(start, engine, model_dir):
    engine.profile = AUTOREGRESSIVE
    engine.models.append({"id": "ink", "parent": "base"})
    client = start(SM_VLLM_ENABLE_LORA="true")
    assert [seen.fields["lora_name"] for seen in engine.seen] == ["oil"]
    for route in (CHAT, "/tokenize", None):
        client.invoke(route, {"lora": "ink", "model": "base"})
        assert (engine.last.fields, engine.last.headers[HEADER.lower()]) == ({"model": "ink"}, "ink")
    write_adapter(model_dir / "adapters" / "oil", rank=2)
    assert "has not loaded" in error_of(client.invoke(CHAT, {"model": "oil"}), 400)
    assert "scale" in error_of(client.invoke(CHAT, {"lora": {"name": "ink", "scale": 0.5}}), 400)
    assert "ignore an adapter" in error_of(client.invoke("/v1/audio/speech", {"model": "ink"}), 400)

    source = str(write_adapter(model_dir / "later"))
    assert client.post("/adapters", json={"name": "new", "src": source}).status_code == 200
    assert (engine.last.path, json.loads(engine.last.body)) == (
        "/v1/load_lora_adapter",
        {"lora_name": "new", "lora_path": source},
    )
    assert client.invoke(CHAT, {"model": "new"}).status_code == 200
    engine.reply("/v1/load_lora_adapter", JSONResponse({"detail": "Not Found"}, 404))
    assert "UPDATING" in error_of(client.post("/adapters", json={"name": "newer", "src": source}), 400)


@pytest.mark.parametrize("profile", [None, replace(DIFFUSION, kind="mixed")])
def test_chat_refuses_an_adapter_unless_the_kind_of_model_makes_it_safe(start, engine, profile):
    engine.profile = profile
    client = start(SM_VLLM_ENABLE_LORA="true")
    error_of(client.invoke(CHAT, {"lora": "ink"}), 400)
    assert client.invoke(IMAGES, {"lora": "ink"}).status_code == 200
