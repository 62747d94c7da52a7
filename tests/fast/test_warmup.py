import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from starlette.responses import JSONResponse, Response

from omni_sm_serve.engine_info import PROFILE_PATH
from omni_sm_serve.gateway.warmup import precompile
from tests.support.adapters import write_adapter
from tests.support.fake_engine import AUTOREGRESSIVE, DIFFUSION, FUSED
from tests.support.servers import closing_of, error_of, wait_until

IMAGES, SYNC = "/v1/images/generations", "/v1/videos/sync"
AUTOMATIC = {"OMNI_SM_WARMUP": ""}
WITH_LORA = AUTOMATIC | {"SM_VLLM_ENABLE_LORA": "true"}


def adapters_run(engine):
    """None is the base model."""
    return [seen.lora["name"] if seen.lora and seen.lora["scale"] else None for seen in engine.seen]


def failure_of(client):
    return wait_until(lambda: (text := client.get("/ping").text).count("failed:") and text)


def test_ping_is_503_until_the_main_route_has_run(start, engine, logged):
    engine.gate.clear()
    client = start(ready=False, **AUTOMATIC)
    wait_until(lambda: engine.seen)
    assert "warming" in error_of(client.get("/ping"), 503)
    assert "warming" in error_of(client.invoke(IMAGES, {}), 503)
    engine.gate.set()
    wait_until(lambda: client.post("/ping").status_code == 200)
    assert [seen.path for seen in engine.seen] == [IMAGES]
    assert "Warm-up took" in logged.text


def test_adapters_run_highest_rank_first_and_in_a_batch(start, engine, model_dir):
    write_adapter(model_dir / "adapters/oil", rank=16)
    engine.profile = replace(DIFFUSION, batch_size=8)
    start(**WITH_LORA)
    assert adapters_run(engine) == [None, "oil", None, None, *["oil"] * 4, *[None] * 4, "ink", None]


def test_new_target_layers_warm_everything_up_again(start, engine, model_dir):
    client = start(**WITH_LORA)
    for name, layer, expected in [
        ("same", "transformer_blocks.0.attn.to_q", ["same", None]),
        ("other", "transformer_blocks.1.attn.to_v", ["other", None, "ink", "other", None]),
    ]:
        engine.seen.clear()
        client.post("/adapters", json={"name": name, "src": str(write_adapter(model_dir / name, layer=layer))})
        assert adapters_run(engine) == expected


def test_layers_that_only_the_config_names_are_new_layers_too(start, engine, model_dir):
    client = start(**WITH_LORA)
    engine.seen.clear()
    source = write_adapter(model_dir / "wide", target_modules=["to_q", "to_v"])
    client.post("/adapters", json={"name": "wide", "src": str(source)})
    assert adapters_run(engine) == ["wide", None, "ink", "wide", None]


def test_refused_adapter_with_new_layers_leaves_the_others_warm(start, engine, model_dir):
    client = start(**WITH_LORA)
    engine.seen.clear()
    engine.ignored_adapters.add("dud")
    source = write_adapter(model_dir / "dud", layer="transformer_blocks.1.attn.to_v")
    for _ in range(2):
        error_of(client.post("/adapters", json={"name": "dud", "src": str(source)}), 400)
    assert adapters_run(engine) == ["dud", None, "ink", None]


def test_retries_of_an_adapter_that_cannot_load_do_not_warm_the_others_again(start, engine, model_dir):
    async def refuse_dud(request, seen):
        return JSONResponse({"detail": "cannot load"}, 500 if adapters_run(engine)[-1] == "dud" else 200)

    client = start(**WITH_LORA)
    engine.seen.clear()
    engine.handlers[IMAGES] = refuse_dud
    source = write_adapter(model_dir / "dud", layer="transformer_blocks.1.attn.to_v")
    for _ in range(2):
        error_of(client.post("/adapters", json={"name": "dud", "src": str(source)}), 400)
    assert adapters_run(engine) == ["dud", None, "ink", None, "dud", None]


@pytest.mark.parametrize("max_queue", ["0", "1"])
def test_callers_waiting_for_verification_count_against_the_queue(start, engine, model_dir, max_queue):
    client = start(**WITH_LORA, OMNI_SM_MAX_QUEUE=max_queue)
    body = {"lora": {"name": "new", "path": str(write_adapter(model_dir / "new"))}}
    engine.gate.clear()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.invoke, IMAGES, body)
        wait_until(lambda: client.metric("omni_sm_queue_depth") == 1)
        second = client.invoke(IMAGES, body)
        with client.socket("/v1/realtime/video") as websocket:
            websocket.send(json.dumps({"type": "session.start", **body}))
            assert closing_of(websocket)[1] == 1013
        engine.gate.set()
    assert "OMNI_SM_MAX_QUEUE" in error_of(second, 429)
    assert first.result().status_code == 200
    assert (client.metric("omni_sm_queue_depth"), client.metric("omni_sm_queue_bytes")) == (0, 0)


def test_mistyped_relative_path_is_named_as_such(start, engine):
    async def no_hub(request, seen):
        return JSONResponse({"detail": "offline"}, 500 if adapters_run(engine)[-1] == "a" else 200)

    engine.handlers[IMAGES] = no_hub
    assert "no such directory" in failure_of(start(ready=False, **WITH_LORA, SM_VLLM_LORA_MODULES="a=adapters/inkk"))


def test_adapter_without_effect_stops_start_up(start, engine):
    engine.ignored_adapters.add("oil")
    assert "'oil'" in failure_of(start(ready=False, **WITH_LORA))


def test_adapter_without_effect_cannot_be_registered_or_used_by_path(start, engine, model_dir):
    client = start(**WITH_LORA)
    engine.ignored_adapters.add("dud")
    source = str(write_adapter(model_dir / "dud"))
    assert "no effect" in error_of(client.invoke(IMAGES, {"lora": {"name": "dud", "path": source}}), 400)
    assert "no effect" in error_of(client.post("/adapters", json={"name": "dud", "src": source}), 400)
    error_of(client.invoke(IMAGES, {"lora": "dud"}), 404)


def test_adapters_beyond_the_time_bound_are_verified_at_their_first_request(start, engine, monkeypatch):
    monkeypatch.setattr(precompile, "ADAPTER_SECONDS", 0)
    engine.ignored_adapters.add("oil")
    client = start(**WITH_LORA)
    assert adapters_run(engine) == [None]
    for _ in range(2):
        assert client.invoke(IMAGES, {"lora": "ink"}).status_code == 200
    assert adapters_run(engine) == [None, "ink", None, None, "ink", "ink"]
    assert "no effect" in error_of(client.invoke(IMAGES, {"lora": "oil"}), 400)


def test_foreign_upstream_proves_an_adapter_on_the_route_that_asks_for_it(start, engine):
    engine.profile = None
    engine.ignored_adapters.add("oil")
    client = start(**WITH_LORA)
    assert engine.seen == []
    assert "no effect" in error_of(client.invoke("/v1/videos", {"lora": "oil"}), 400)
    assert {seen.path for seen in engine.seen} == {SYNC}


def test_configured_warm_up_replaces_the_automatic_one(start, engine, tmp_path):
    (tmp_path / "warmup.json").write_text(json.dumps([{"route": SYNC, "body": {"prompt": "mine", "lora": "oil"}}]))
    start(**WITH_LORA | {"OMNI_SM_WARMUP": str(tmp_path / "warmup.json")})
    assert {(seen.path, seen.fields["prompt"]) for seen in engine.seen} == {(SYNC, "mine")}
    assert adapters_run(engine) == ["oil", None, "ink", None, None, "oil", None]


@pytest.mark.parametrize(("fewest", "repeated"), [(1, 2), (50, 50)])
def test_configured_warm_up_is_repeated_with_few_steps_if_the_model_takes_them(start, engine, fewest, repeated):
    async def refuse_few_steps(request, seen):
        if seen.fields["num_inference_steps"] < fewest:
            return JSONResponse({"detail": "too few steps"}, 400)
        return Response(str(adapters_run(engine)[-1]))

    engine.handlers[IMAGES] = refuse_few_steps
    body = {"size": "1024x1024", "num_inference_steps": 50}
    start(**WITH_LORA | {"OMNI_SM_WARMUP": json.dumps([{"route": IMAGES, "body": body}])})
    assert [seen.fields["num_inference_steps"] for seen in engine.seen] == [50, 2, *[repeated] * 5]
    assert {seen.fields["size"] for seen in engine.seen} == {"1024x1024"}


def test_each_configured_size_is_rendered_twice_where_it_can_get_a_graph(start, engine):
    engine.profile = FUSED
    configured = [{"route": IMAGES, "body": {"size": size, "num_inference_steps": 9}} for size in ("64x64", "96x96")]
    start(OMNI_SM_WARMUP=json.dumps(configured))
    rendered = [(seen.fields["size"], seen.fields["num_inference_steps"]) for seen in engine.seen]
    assert rendered == [("64x64", 9), ("64x64", 2), ("96x96", 9), ("96x96", 2)]


def test_failed_warm_up_is_fatal_only_if_it_was_configured(start, engine, logged):
    engine.reply(IMAGES, JSONResponse({"detail": "size must be square"}, 400))
    assert "size must be square" in failure_of(
        start(ready=False, OMNI_SM_WARMUP=json.dumps([{"route": IMAGES, "body": {}}]))
    )
    logged.clear()
    start(**AUTOMATIC)
    assert [record.levelname for record in logged.records if "size must be square" in record.message] == ["WARNING"]


def test_configured_video_job_is_waited_for(start, engine):
    engine.reply(SYNC, JSONResponse({"detail": "no such solver"}, 500))
    client = start(ready=False, OMNI_SM_WARMUP=json.dumps([{"route": "/v1/videos", "body": {"prompt": "x"}}]))
    assert "no such solver" in failure_of(client)


@pytest.mark.parametrize(
    "reply",
    [
        'data: {"error": {"message": "no voice", "code": 400}}\n\ndata: [DONE]\n\n',
        'event: speech.audio.error\ndata: {"error":{"type":"x","message":"no voice"}}\n\n',
        '{"results":[{"status":"success","error":null},{"status":"error","error":"no voice"}]}',
    ],
)
def test_configured_warm_up_that_fails_inside_a_200_stops_start_up(start, engine, reply):
    configured = {"OMNI_SM_WARMUP": json.dumps([{"route": "/v1/audio/speech", "body": {}}])}
    engine.reply("/v1/audio/speech", Response(reply))
    assert "failed: no voice" in failure_of(start(ready=False, **configured))
    engine.reply("/v1/audio/speech", JSONResponse({"error": None, "content": reply}))
    assert start(**configured).get("/ping").status_code == 200


@pytest.mark.parametrize("profile", [AUTOREGRESSIVE, replace(DIFFUSION, main_route="/v1/audio/generate")])
def test_default_adapter_that_the_engine_would_ignore_stops_start_up(start, engine, model_dir, profile):
    engine.profile = profile
    assert "SM_VLLM_LORA_PATH" in failure_of(start(ready=False, SM_VLLM_LORA_PATH=str(model_dir / "adapters/ink")))


def test_adapter_that_breaks_the_base_model_stops_start_up(start, engine):
    async def broken_by_adapter(request, seen):
        return JSONResponse({"detail": "out of memory"}, 500 if any(adapters_run(engine)) else 200)

    engine.handlers[IMAGES] = broken_by_adapter
    assert "out of memory" in failure_of(start(ready=False, **WITH_LORA))


def test_retries_of_a_broken_adapter_share_one_verification(start, engine, model_dir):
    async def refuse_adapters(request, seen):
        return JSONResponse({"detail": "cannot load"}, 500 if adapters_run(engine)[-1] else 200)

    client = start(**WITH_LORA)
    engine.handlers[IMAGES] = refuse_adapters
    engine.seen.clear()
    lora = {"name": "bad", "path": str(write_adapter(model_dir / "bad"))}
    for _ in range(5):
        assert "cannot load" in error_of(client.invoke(IMAGES, {"lora": lora}), 400)
    assert adapters_run(engine) == ["bad", None]


def test_model_that_does_not_repeat_itself_gets_a_warning(start, engine, logged):
    async def never_the_same(request, seen):
        return Response(b"%d" % len(engine.seen), media_type="image/png")

    engine.handlers[IMAGES] = never_the_same
    start(**WITH_LORA)
    assert "no adapter can be checked" in logged.text


@pytest.mark.parametrize(("given", "sent"), [(42, 42), (None, 1)])
def test_configured_seed_and_steps_are_not_given_twice(start, engine, given, sent):
    extra = {"seed": given, "num_inference_steps": 9}
    request = {"route": "/v1/chat/completions", "body": {"messages": [], "extra_body": extra}}
    start(**WITH_LORA | {"OMNI_SM_WARMUP": json.dumps([request])})
    assert engine.last.fields | {"lora": 0} == {"messages": [], "seed": sent, "num_inference_steps": 2, "lora": 0}


@pytest.mark.parametrize("path", [PROFILE_PATH, "/openapi.json", "/v1/models"])
@pytest.mark.parametrize("bad", [Response(status_code=500), Response("<html>"), JSONResponse([])])
def test_facts_that_cannot_be_read_are_retried_and_then_stop_start_up(start, engine, monkeypatch, path, bad):
    monkeypatch.setattr("omni_sm_serve.gateway.upstream.client.READ_PAUSE_SECONDS", 0)
    engine.reply(path, bad)
    assert f"{path} could not be read in 5 attempts" in failure_of(start(ready=False))


def test_one_failed_read_of_the_profile_costs_neither_the_queue_nor_the_warm_up(start, engine, monkeypatch):
    monkeypatch.setattr("omni_sm_serve.gateway.upstream.client.READ_PAUSE_SECONDS", 0)

    async def fail_once(request, seen):
        del engine.handlers[PROFILE_PATH]
        return Response(status_code=500)

    engine.handlers[PROFILE_PATH] = fail_once
    start(**AUTOMATIC)
    assert [seen.path for seen in engine.seen] == [PROFILE_PATH, IMAGES]


def test_missing_guard_stops_start_up_unless_the_risk_is_accepted(start, engine, logged):
    engine.profile = replace(AUTOREGRESSIVE, missing_guards=("The guard 'x' is off, because its patch of a:b is.",))
    said = failure_of(start(ready=False))
    assert ("a:b" in said, "OMNI_SM_ALLOW_MISSING_GUARDS=true" in said) == (True, True)
    start(OMNI_SM_ALLOW_MISSING_GUARDS="true")
    assert "starts all the same" in logged.text


@pytest.mark.parametrize(
    ("images", "said"),
    [
        ("aaaba", "Fusing is proved"),
        ("aabbcb", "Fusing is proved"),
        ("aabcd", "cannot be proved"),
        ("aaaaa", "had no effect"),
        ("aaabb", "did not return exactly"),
    ],
)
def test_fusing_must_change_the_image_and_give_the_base_back(start, engine, logged, images, said):
    """Each letter is the image of one render. The first is the warm-up's own."""
    engine.profile, letters = FUSED, iter(images)

    async def render(request, seen):
        return JSONResponse({"data": [{"b64_json": next(letters) * 64}]})

    engine.handlers[IMAGES] = render
    client = start(ready="proved" in said, **WITH_LORA)
    assert said in (logged.text if "proved" in said else failure_of(client))
