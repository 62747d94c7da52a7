"""The gateway in front of an engine that has the plugin: placing instead of trying, bare files, and stacks."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from openai import OpenAI
from starlette.responses import JSONResponse

from tests.support.adapters import write_adapter, write_kohya
from tests.support.fake_engine import DIFFUSION, FUSED, LAYERS
from tests.support.media import png
from tests.support.servers import error_of, wait_until

IMAGES, CHAT, SYNC = "/v1/images/generations", "/v1/chat/completions", "/v1/videos/sync"
WITH_LORA = {"SM_VLLM_ENABLE_LORA": "true", "OMNI_SM_WARMUP": ""}
STACK = [{"name": "ink", "scale": 0.7}, "oil"]


@pytest.fixture
def client(start, engine):
    engine.profile = FUSED
    return start(**WITH_LORA)


def members(lora):
    assert lora["scale"] == 1
    return [(path.rpartition("/")[2], scale) for path, _, scale in json.loads(lora["path"])]


def test_placing_is_an_adapters_only_check_and_is_done_once(client, engine, model_dir):
    assert (engine.placed, [seen.lora["name"] for seen in engine.seen if seen.lora]) == (["ink", "oil"], ["probe"])
    del engine.seen[1:]
    client.post("/adapters", json={"name": "pen", "src": str(write_kohya(model_dir / "pen.safetensors", rank=1024))})
    for lora in ["pen", *[{"path": str(write_adapter(model_dir / "new"))}] * 2]:
        assert client.invoke(IMAGES, {"lora": lora}).status_code == 200
    assert (engine.placed[2:], len(engine.seen)) == (["pen.safetensors", "new"], 4)


def test_engines_layers_are_still_compiled_before_callers_come(start, engine):
    engine.profile = LAYERS
    start(**WITH_LORA)
    assert engine.placed == ["ink", "oil"]
    assert {seen.lora["name"] for seen in engine.seen if seen.lora} == {"ink", "oil"}


@pytest.mark.parametrize(("verdict", "status"), [({"fault": "x is not finite"}, 400), ({"error": "no memory"}, 500)])
def test_plugins_verdict_reaches_the_caller_and_nothing_is_rendered(client, engine, model_dir, verdict, status):
    engine.verdicts["bad"] = verdict
    engine.seen.clear()
    bad = {"path": str(write_adapter(model_dir / "bad"))}
    replies = [client.invoke(route, {"lora": lora}) for route, lora in [(IMAGES, bad), ("/v1/videos", ["ink", bad])]]
    replies.append(client.post("/adapters", json={"name": "bad", "src": bad["path"]}))
    assert all(next(iter(verdict.values())) in error_of(reply, status) for reply in replies)
    assert engine.seen == []


def test_refused_folder_stops_start_up_even_without_a_warm_up(start, engine):
    engine.profile, engine.verdicts["oil"] = FUSED, {"fault": "x is not finite"}
    client = start(ready=False, SM_VLLM_ENABLE_LORA="true")
    wait_until(lambda: "x is not finite" in client.get("/ping").text)


def test_files_in_adapters_are_used_or_logged(start, engine, model_dir, logged):
    folder = model_dir / "adapters"
    for name in ("pen.v2.safetensors", "nan.safetensors", "ink.safetensors", "oil/old.safetensors"):
        write_kohya(folder / name)
    (folder / "cut.safetensors").write_text("version https://git-lfs")
    (folder / "style.ckpt").touch()
    engine.profile, engine.verdicts["nan.safetensors"] = FUSED, {"fault": "x is not finite"}
    client = start(**WITH_LORA)
    assert {card["id"] for card in client.get("/v1/models").json()["data"]} == {"base", "ink", "oil", "pen.v2"}
    client.invoke(IMAGES, {"model": "pen.v2"})
    assert engine.last.lora["path"] == str(folder / "pen.v2.safetensors")
    unused = {record.args[0] for record in logged.records if "is not used" in record.message}
    assert unused == {folder / name for name in ("ink.safetensors", "oil/old.safetensors", "style.ckpt")}
    for name, fault in [("cut", "Git LFS"), ("nan", "not finite")]:
        assert fault in error_of(client.invoke(IMAGES, {"model": name}), 400)
        assert fault in logged.text


def test_without_the_plugin_files_and_stacks_are_refused_with_the_reason(start, engine, model_dir):
    write_kohya(model_dir / "adapters/pen.safetensors")
    engine.profile = DIFFUSION
    client = start(**WITH_LORA)
    for lora in ("pen", STACK):
        assert "does not report the plugin" in error_of(client.invoke(IMAGES, {"lora": lora}), 400)
    assert client.invoke(IMAGES, {"lora": ["ink"]}).status_code == 200


def test_default_adapter_may_be_a_file(start, engine, model_dir):
    path = str(write_kohya(model_dir / "pen.safetensors"))
    engine.profile = replace(FUSED, lora_path=path, lora_scale=0.5)
    start(SM_VLLM_LORA_PATH=path).invoke(IMAGES, {})
    assert engine.last.lora | {"int_id": 0} == {"name": "pen", "path": path, "scale": 0.5, "int_id": 0}


def test_stack_in_every_spelling_on_every_route(client, engine, model_dir):
    engine.seen.clear()
    by_path = ["oil", {"lora_path": str(model_dir / "adapters/ink"), "lora_scale": "0.7"}]
    for route in (IMAGES, "/v1/images/edits", "/v1/videos", SYNC, CHAT, f"{CHAT}/batch"):
        for body in ({"lora": STACK}, {"lora": json.dumps(STACK)}, {"extra_body": {"lora": by_path}}):
            assert client.invoke(route, body).status_code == 200
    client.invoke(SYNC, data={"lora": json.dumps(STACK)})
    with OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0) as sdk:
        for stack in (STACK, [{"name": "oil", "scale": 1}, STACK[0]]):
            sdk.images.edit(image=png(), prompt="x", extra_body={"lora": stack})
    sent = [seen.lora for seen in engine.seen]
    with client.socket("/v1/realtime/video") as websocket:
        websocket.send(json.dumps({"type": "session.start", "lora": STACK}))
        sent.append(json.loads(websocket.recv(10))["lora"])
    assert [members(lora) for lora in sent] == [[("ink", 0.7), ("oil", 1)]] * 22
    assert len({lora["int_id"] for lora in sent}) == 1
    client.invoke(IMAGES, {"lora": ["ink", "oil"]})
    assert engine.last.lora["int_id"] != sent[0]["int_id"]


def test_short_lists(client, engine):
    client.invoke(IMAGES, {"lora": [{"name": "ink", "scale": 0.7}]})
    assert (engine.last.lora["name"], engine.last.lora["scale"]) == ("ink", 0.7)
    client.invoke(IMAGES, {"lora": []})
    assert engine.last.lora is None


def test_bad_stacks_never_reach_the_engine(client, engine, tmp_path):
    assert client.invoke(IMAGES, {"lora": ["ink"] * 8}).status_code == 200
    engine.seen.clear()
    for body, status, hint in [
        ({"lora": ["ink"] * 9}, 400, "the limit is 8"),
        ({"lora": ["ink", "inc"]}, 404, "Unknown adapter 'inc'"),
        ({"lora": ["ink", {"path": str(write_adapter(tmp_path / "outside"))}]}, 403, "OMNI_SM_LORA_DIRS"),
        ({"lora": ["ink", {"path": "someone/adapter"}]}, 403, "OMNI_SM_LORA_DIRS"),
        *(({"lora": ["ink", member]}, 400, "must name") for member in (None, "", ["oil"], {"scale": 0.5})),
        ({"lora": ["ink", {"name": "oil", "scale": "nan"}]}, 400, "number"),
        ({"lora": ["ink", {"name": "oil", "scale": 1e39}]}, 400, "1,000,000"),
        ({"lora": ["ink", {"name": "oil", "weight": 0.5}]}, 400, "ignore 'weight'"),
        ({"lora": STACK, "lora_scale": 0.5}, 400, "ignore 'lora_scale'"),
        ({"lora": STACK, "model": "ink"}, 400, "besides"),
        ({"lora": STACK, "extra_body": {"lora": ["ink", "oil"]}}, 400, "besides"),
    ]:
        assert hint in error_of(client.invoke(IMAGES, body), status)
    assert "its own scale" in error_of(client.invoke(IMAGES, {"lora": STACK}, attributes="adapter_scale=2"), 400)
    assert "JSON text" in error_of(client.invoke(SYNC, data={"lora[][name]": ["ink", "oil"], "lora[][scale]": 2}), 400)
    assert "ignore an adapter" in error_of(client.invoke("/v1/audio/speech", {"lora": STACK}), 400)
    assert engine.seen == []


def test_stack_must_fit_the_engines_layers(start, engine, model_dir):
    write_adapter(model_dir / "adapters/oil", rank=510)
    engine.profile = LAYERS
    assert "add up to 514" in error_of(start(**WITH_LORA).invoke(IMAGES, {"lora": STACK}), 400)


@pytest.mark.parametrize(("engine_status", "status"), [(200, 200), (500, 409)])
def test_member_that_changes_gives_the_checked_weights_or_a_clear_error(
    client, engine, model_dir, engine_status, status
):
    engine.reply(IMAGES, JSONResponse({}, engine_status))
    engine.seen.clear()
    engine.gate.clear()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.invoke, IMAGES, {"lora": STACK})
        wait_until(lambda: engine.seen)
        write_adapter(model_dir / "adapters/oil", rank=2)
        engine.gate.set()
    assert waiting.result().status_code == status


def test_files_that_are_swapped_before_they_are_placed_are_placed_again(client, engine, model_dir):
    live, other = write_adapter(model_dir / "live"), write_adapter(model_dir / "next", rank=2)
    engine.seen.clear()
    engine.gate.clear()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.invoke, IMAGES, {"lora": {"path": str(live)}})
        wait_until(lambda: "live" in engine.placed)
        live.rename(model_dir / "old")
        other.rename(live)
        engine.gate.set()
    error_of(waiting.result(), 409)
    assert engine.seen == []
    live.rename(other)
    (model_dir / "old").rename(live)  # which gives the first id again
    assert client.invoke(IMAGES, {"lora": {"path": str(live)}}).status_code == 200
    assert engine.placed.count("live") == 2


def test_link_keeps_its_name_and_its_neighbours_only_inside_a_root(client, engine, model_dir, tmp_path):
    blob = write_kohya(model_dir / "blobs/0a1b")
    inner, outer = model_dir / "ink_low_noise.safetensors", tmp_path / "ink_low_noise.safetensors"
    for link, sent in [(inner, inner), (outer, blob)]:
        link.symlink_to(blob)
        client.invoke(IMAGES, {"lora": {"path": str(link)}})
        assert engine.last.lora["path"] == str(sent)
    (model_dir / "out.safetensors").symlink_to(write_kohya(tmp_path / "outside.safetensors"))
    error_of(client.invoke(IMAGES, {"lora": {"path": str(model_dir / "out.safetensors")}}), 403)


def test_files_may_change_while_the_model_loads(start, engine, model_dir):
    engine.profile, engine.health = FUSED, 503
    client = start(ready=False, **WITH_LORA)
    write_adapter(model_dir / "adapters/ink", rank=2)
    (model_dir / "adapters/oil/adapter_model.safetensors").unlink()
    engine.health = 200
    wait_until(lambda: client.get("/ping").status_code == 200)
    assert engine.placed == ["ink"]
    assert client.invoke(IMAGES, {"lora": "ink"}).status_code == 200
    assert "no adapter_model.safetensors" in error_of(client.invoke(IMAGES, {"lora": "oil"}), 400)
