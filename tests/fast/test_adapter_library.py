"""Adapters from OMNI_SM_ADAPTERS, in moto and in a directory. The fake engine's image is the adapter's files."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from starlette.responses import JSONResponse

from omni_sm_serve import aws, s3
from omni_sm_serve.doctor.configuration import check_configuration
from omni_sm_serve.errors import SettingsError
from omni_sm_serve.gateway.lora import versions
from omni_sm_serve.protocol import limits
from omni_sm_serve.settings import Settings
from tests.support.adapters import write_adapter, write_kohya
from tests.support.fake_engine import FUSED
from tests.support.sagemaker import BUCKET
from tests.support.servers import ATTRIBUTES, error_of, request_lines, wait_until

IMAGES = "/v1/images/generations"
FRESH = 0.15


class Place:
    """Writes to an s3:// prefix or a directory. An adapter's rank tells its version."""

    def __init__(self, location, moto, scratch):
        self.location, self.moto, self._scratch = location, moto, scratch
        if not moto:
            Path(location).mkdir()

    def write(self, key, data):
        if self.moto:
            self.moto.put_object(Bucket=BUCKET, Key=f"{s3.split(self.location)[1]}/{key}", Body=data)
        else:
            Path(self.location, key).parent.mkdir(parents=True, exist_ok=True)
            Path(self.location, key).write_bytes(data)

    def add(self, name, rank):
        self.write(f"{name}.safetensors", write_kohya(self._scratch / "file.safetensors", rank).read_bytes())

    def add_file_of_folder(self, name, file, rank):
        self.write(f"{name}/{file}", (write_adapter(self._scratch / "folder", rank) / file).read_bytes())

    def delete(self, key):
        if self.moto:
            self.moto.delete_object(Bucket=BUCKET, Key=f"{s3.split(self.location)[1]}/{key}")
        else:
            Path(self.location, key).unlink()

    def downloads(self):
        return [path for method, path in self.moto.weather.calls if method == "GET" and path.endswith("tensors")]


@pytest.fixture(autouse=True)
def reading_engine(engine, monkeypatch):
    """Has the engine answer with the rank in each of the files that it is given."""

    def ranks_in(path):
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        configs = [json.loads(file.read_bytes())["r"] for file in files if file.suffix == ".json"]
        return configs + [int(file.read_bytes().split(b'"shape": [')[1].split(b",")[0]) for file in files[-1:]]

    async def render(request, seen):
        path = seen.lora["path"]
        paths = [member[0] for member in json.loads(path)] if path.startswith("[") else [path]
        return JSONResponse({"ranks": sorted(rank for own in paths for rank in ranks_in(Path(own)))})

    engine.profile, engine.handlers[IMAGES] = FUSED, render
    monkeypatch.setattr(limits, "ADAPTER_FRESH_SECONDS", FRESH)
    monkeypatch.setattr(limits, "ADAPTER_SETTLE_SECONDS", 0)


@pytest.fixture
def place(location, request, tmp_path):
    return Place(location, request.getfixturevalue("moto") if location.startswith("s3:") else None, tmp_path)


@pytest.fixture
def in_s3(bucket, tmp_path):
    return Place(bucket.store, bucket, tmp_path)


def draw(client, lora, tenant=None, **fields):
    return client.invoke(IMAGES, {"prompt": "a", "lora": lora, **fields}, attributes=f"tenant={tenant}" * bool(tenant))


def ranks(*arguments, **fields):
    reply = draw(*arguments, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["ranks"]


def listed(client, query=""):
    return client.get(f"/v1/models?{query}").json()


def test_adapter_works_once_uploaded_and_follows_its_replacement_and_deletion(start, place, logged):
    client = start(OMNI_SM_ADAPTERS=place.location)
    assert "GET /v1/models lists" in error_of(draw(client, "new"), 404)
    place.add("new", 2)
    first = aws.Client(client.url).invoke(IMAGES, {"prompt": "a", "model": "new"})
    place.add("new", 3)
    time.sleep(FRESH)
    second = draw(client, "new")
    assert (first.documents[0]["ranks"], second.json()["ranks"]) == ([2], [3])
    old, new = (line["adapter_version"] for line in request_lines(logged, 3)[1:])
    assert first.adapter_version == old != new
    assert f"adapter_version={new}" in second.headers[ATTRIBUTES]
    place.delete("new.safetensors")
    time.sleep(FRESH)
    assert error_of(draw(client, "new"), 404)


def test_tenant_gets_its_own_adapters_and_then_the_models_and_the_common_ones(start, place):
    for name, rank in {"both": 1, "common": 2, "tenants/a/both": 3, "tenants/a/ink": 5, "tenants/a/secret": 6}.items():
        place.add(name, rank)
    client = start(OMNI_SM_ADAPTERS=place.location)
    assert [ranks(client, name, "a") for name in ("both", "common", "ink", "oil")] == [[3], [2], [5], [4, 4]]
    assert ranks(client, ["secret", "common"], "a") == [2, 6]
    assert {card["id"] for card in listed(client, "tenant=a")["data"]} >= {"secret", "common", "ink", "base"}
    for tenant in ("b", "A", None):
        assert [ranks(client, name, tenant) for name in ("both", "ink")] == [[1], [4, 4]]
        for name in ("secret", "secre", "tenants/a/secret", "../a/secret", "tenants", "a/secret"):
            assert "secret" not in error_of(draw(client, name, tenant), 404).replace(name, "", 1)
        assert "secret" not in json.dumps(listed(client, f"tenant={tenant}" * bool(tenant)))


def test_no_path_or_s3_location_reaches_a_tenants_files(start, model_dir, in_s3):
    secret = write_kohya(model_dir / "adapters/tenants/a/secret.safetensors")
    client = start(OMNI_SM_ADAPTERS=str(model_dir / "adapters"))
    assert ranks(client, "secret", "a") == [4]
    assert error_of(draw(client, {"path": str(secret)}, "b"), 403)
    assert error_of(draw(client, "ink", "b", image_path=str(secret)), 403)
    shutil.rmtree(secret.parents[1])
    writer = start(OMNI_SM_ADAPTERS=in_s3.location, OMNI_SM_S3_PREFIXES=f"s3://{BUCKET}")
    overwriting = writer.invoke(IMAGES, {}, attributes=f"output={in_s3.location}/tenants/a/secret.safetensors")
    assert "inside OMNI_SM_ADAPTERS" in error_of(overwriting, 403)


def test_folder_that_is_being_replaced_is_taken_when_its_files_have_rested(start, place, monkeypatch):
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        place.add_file_of_folder("pair", file, 2)
    place.write("pair/optimizer.pt", bytes(2**20))
    client = start(OMNI_SM_ADAPTERS=place.location, OMNI_SM_ADAPTER_CACHE_GB="0.0001")
    assert ranks(client, "pair") == [2, 2]
    monkeypatch.setattr(limits, "ADAPTER_SETTLE_SECONDS", 2)  # S3 gives whole seconds
    place.add_file_of_folder("pair", "adapter_config.json", 3)
    time.sleep(FRESH)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ranks, client, "pair")
        time.sleep(0.2)
        place.add_file_of_folder("pair", "adapter_model.safetensors", 3)
        assert waiting.result() == [3, 3]


def test_first_file_of_a_new_folder_is_not_taken_for_the_whole_adapter(start, place, monkeypatch):
    client = start(OMNI_SM_ADAPTERS=place.location)
    monkeypatch.setattr(limits, "ADAPTER_SETTLE_SECONDS", 2)
    place.add_file_of_folder("pair", "adapter_model.safetensors", 3)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ranks, client, "pair")
        time.sleep(0.2)
        place.add_file_of_folder("pair", "adapter_config.json", 3)
        assert waiting.result() == [3, 3]


def test_tenants_unusable_folder_does_not_give_it_the_common_adapter(start, place):
    place.add("logo", 2)
    place.add("tenants/a/logo/checkpoint-500/adapter_model", 3)
    assert "safetensors" in error_of(draw(start(OMNI_SM_ADAPTERS=place.location), "logo", "a"), 400)


def test_file_that_is_replaced_between_its_listing_and_its_download_gives_the_new_version(start, in_s3):
    in_s3.add("new", 2)
    client = start(OMNI_SM_ADAPTERS=in_s3.location)

    def replace_once(method, path):
        if method == "GET" and path.endswith("new.safetensors") and len(in_s3.downloads()) == 1:
            in_s3.add("new", 3)

    in_s3.moto.weather.before = replace_once
    reply = draw(client, "new")
    key = f"{s3.split(in_s3.location)[1]}/new.safetensors"
    assert reply.json()["ranks"] == [3]
    assert in_s3.moto.head_object(Bucket=BUCKET, Key=key)["ETag"][1:13] in reply.headers[ATTRIBUTES]


def test_first_uses_share_one_fetch_which_holds_up_nobody_else(start, in_s3):
    for name in ("slow", "quick"):
        in_s3.add(name, 2)
    client, may_end = start(OMNI_SM_ADAPTERS=in_s3.location, OMNI_SM_MAX_CONCURRENCY="1"), threading.Event()
    in_s3.moto.weather.before = lambda *call: call[0] == "GET" and "slow" in call[1] and not may_end.wait(20)
    with ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(ranks, client, "slow", f"t{number}") for number in range(6)]
        wait_until(in_s3.downloads)
        assert ranks(client, "quick") == [2]
        assert not any(future.done() for future in waiting)
        may_end.set()
        assert [future.result() for future in waiting] == [[2]] * 6
    assert len(in_s3.downloads()) == 2


def test_cache_keeps_to_its_cap_and_keeps_the_files_of_waiting_requests(start, place, engine, tmp_path):
    for rank in range(100, 108):
        place.add(f"n{rank}", rank)
    size = (tmp_path / "file.safetensors").stat().st_size
    client = start(OMNI_SM_ADAPTERS=place.location, OMNI_SM_ADAPTER_CACHE_GB=str(3 * size / 2**30))
    render, counts = engine.handlers[IMAGES], []

    async def counting(request, seen):
        counts.append(len(list(Path(seen.lora["path"]).parents[1].glob("*/*"))))
        return await render(request, seen)

    engine.handlers[IMAGES] = counting
    with ThreadPoolExecutor(16) as pool:
        asked = [*range(100, 108)] * 2
        assert list(pool.map(lambda rank: ranks(client, f"n{rank}"), asked)) == [[rank] for rank in asked]
    assert 1 < max(counts) <= 3
    place.add("huge", 1000)
    assert "OMNI_SM_ADAPTER_CACHE_GB" in error_of(draw(client, "huge"), 400)


def test_bad_file_fails_only_its_own_requests_and_is_fetched_once(start, in_s3):
    in_s3.add("good", 2)
    in_s3.write("bad.safetensors", b"version https://git-lfs")
    client = start(OMNI_SM_ADAPTERS=in_s3.location)
    for _ in range(2):
        assert f"in {in_s3.location}/bad.safetensors cannot be used" in error_of(draw(client, "bad"), 400)
    assert (ranks(client, "good"), len(in_s3.downloads())) == ([2], 2)
    in_s3.add("bad", 3)
    time.sleep(FRESH)
    assert ranks(client, "bad") == [3]


@pytest.mark.parametrize("outage", ["errors", "silence"])
def test_cached_adapters_go_on_through_an_outage_for_a_time(start, in_s3, monkeypatch, outage):
    in_s3.add("cached", 2)
    client = start(OMNI_SM_ADAPTERS=in_s3.location)
    assert ranks(client, "cached", "a") == [2]
    monkeypatch.setattr(versions, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(limits, "STORE_SECONDS", 0.3)
    in_s3.moto.weather.before = lambda *_: time.sleep(0.5 * (outage == "silence")) or (503, "ServiceUnavailable")
    time.sleep(FRESH)
    assert ranks(client, "cached", "a") == [2]
    assert error_of(draw(client, "other", "a"), 502)
    monkeypatch.setattr(limits, "ADAPTER_OUTAGE_SECONDS", 0)
    wait_until(lambda: draw(client, "cached", "a").status_code == 502)


def test_unmounted_directory_is_an_outage_and_not_a_deletion(start, tmp_path):
    place = Place(str(tmp_path / "mounted"), None, tmp_path)
    place.add("cached", 2)
    client = start(OMNI_SM_ADAPTERS=place.location)
    assert ranks(client, "cached") == [2]
    shutil.rmtree(place.location)
    time.sleep(FRESH)
    assert ranks(client, "cached") == [2]


def test_models_come_in_pages(start, place):
    names = ["a", "a-2", "a.v2", "b", "c", "é d"]
    for name in names[:3]:
        place.add(name, 2)
    for name in ("b", "tenants/t/c", "é d"):
        place.add_file_of_folder(name, "adapter_model.safetensors", 2)
    place.write("README.md", b"x")
    client, found, after = start(OMNI_SM_ADAPTERS=place.location), [], ""
    while after is not None:
        page = client.get("/v1/models", params={"tenant": "t", "limit": 2, "after": after}).json()
        found += [card["id"] for card in page["data"]]
        after = page["last_id"]
        assert page["has_more"] is bool(after)
    assert (found[:3], sorted(found[3:])) == (["base", "ink", "oil"], names)


def test_start_a_request_and_a_page_make_the_same_calls_however_many_adapters_there_are(start, in_s3):
    def calls():
        in_s3.moto.weather.clear()
        client = start(OMNI_SM_ADAPTERS=in_s3.location)
        assert (ranks(client, "n0", "t"), len(listed(client, "limit=2")["data"])) == ([2], 5)
        return len(in_s3.moto.weather.calls)

    counts = []
    for numbers in (range(3), range(3, 30)):
        for number in numbers:
            in_s3.add(f"n{number}", 2)
        counts.append(calls())
    assert counts == [6, 6]


def test_place_that_cannot_be_listed_stops_start_up(start, bucket, tmp_path):
    for location in ("s3://no-such-bucket/adapters", str(tmp_path / "missing")):
        with pytest.raises(SettingsError, match=r"OMNI_SM_ADAPTERS=.* cannot be used"):
            start(OMNI_SM_ADAPTERS=location)
    with pytest.raises(SettingsError, match="SM_VLLM_ENABLE_LORA is false"):
        Settings.from_env({"OMNI_SM_ADAPTERS": "s3://b/a", "SM_VLLM_ENABLE_LORA": "false"})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OMNI_SM_LORA_DIRS", "/a,s3://b/c"),
        ("SM_VLLM_LORA_MODULES", "ink=s3://b/ink"),
        ("SM_VLLM_LORA_PATH", '["S3://b/ink"]'),
        ("OMNI_SM_WARMUP", "s3://b/warmup.json"),
        ("OMNI_SM_HOOKS", "s3://b/hooks.py"),
        ("SM_VLLM_DEPLOY_CONFIG", "s3://b/deploy.yaml"),
    ],
)
def test_s3_in_a_setting_for_paths_is_refused_by_serve_doctor_and_deploy(name, value):
    with pytest.raises(SettingsError, match=f"{name} takes only paths"):
        Settings.from_env({name: value})
    assert f"{name} takes only paths" in str(list(check_configuration({name: value}, "0.28.0", {})))
    image, role = "123456789012.dkr.ecr.us-east-1.amazonaws.com/omni:1", "arn:aws:iam::123456789012:role/r"
    with pytest.raises(SettingsError, match=f"{name} takes only paths"):
        aws.Deployment(
            name="e", image=image, role=role, instance_types=["ml.g6.xlarge"], model="a/b", environment={name: value}
        )
