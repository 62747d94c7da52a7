"""The store itself, who may reach it, and what releases have stored."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from omni_sm_serve.engine import compile_cache
from omni_sm_serve.errors import SettingsError, StoreError
from omni_sm_serve.settings import Settings
from omni_sm_serve.store import check, open_store, records
from omni_sm_serve.store.base import ChangedError
from tests.support.media import png, wav
from tests.support.servers import error_of, wait_until
from tests.support.stateful_engine import JOBS, SPEECH, VOICES, SpeechEngine, VideoEngine

SAMPLES = Path(__file__).parents[1] / "releases" / "store"


def opened(location):
    check(store := open_store(Settings.from_env({"OMNI_SM_STORE": location}).store))
    return store


def test_a_write_or_delete_holds_only_for_the_version_that_it_names(location):
    store = opened(location)
    first = store.write("a/k", b"first", None)
    second = store.write("a/k", b"second", first)
    for late in (
        lambda: store.write("a/k", b"late", None),
        lambda: store.write("a/k", b"late", first),
        lambda: store.delete("a/k", first),
    ):
        with pytest.raises(ChangedError):
            late()
    assert store.read("a/k") == (b"second", second, 6)
    assert store.read("a/k", 3) == (b"sec", second, 6)
    assert store.read("a/k", 3, 4) == (b"nd", second, 6)
    store.delete("a/k", second)
    with pytest.raises(ChangedError):
        store.write("a/k", b"late", second)
    assert store.read("a/k") is None
    assert store.entries("a/") == store.entries("checks/") == []


def test_of_many_writers_of_one_version_one_wins(location):
    store = opened(location)
    version = store.write("a/k", b"", None)
    assert store.read("a/k", 1) == (b"", version, 0)
    with ThreadPoolExecutor(8) as pool:
        writes = [pool.submit(store.write, "a/k", b"%d" % index, version) for index in range(8)]
    assert [b"%d" % index for index, write in enumerate(writes) if not write.exception()] == [store.read("a/k").data]


def test_entries_come_in_order_and_in_pages(location):
    store = opened(location)
    for name in ("c", "a", "%C3%A9", "b"):
        store.write(f"f/{name}", b"x", None)
    assert [entry.key for entry in store.entries("f/")] == ["f/%C3%A9", "f/a", "f/b", "f/c"]
    assert [entry.key for entry in store.entries("f/", "f/%C3%A9", 2)] == ["f/a", "f/b"]


def test_file_that_goes_during_a_list_does_not_shorten_the_page(tmp_path, monkeypatch):
    store, listdir = opened(str(tmp_path)), os.listdir
    for name in "bcd":
        store.write(f"f/{name}", b"x", None)
    monkeypatch.setattr(os, "listdir", lambda folder: ["a", *listdir(folder)])
    assert [entry.key for entry in store.entries("f/", limit=2)] == ["f/b", "f/c"]


def test_a_store_that_has_gone_is_not_an_empty_one(tmp_path, bucket):
    directory = opened(str(tmp_path / "store"))
    shutil.rmtree(tmp_path / "store")
    for store in (directory, open_store("s3://no-such-bucket/store/")):
        for ask in (store.read, store.entries):
            with pytest.raises(StoreError):
                ask("a/")


@pytest.mark.parametrize(
    ("method", "ending", "permission"),
    [
        ("PUT", "", "PutObject"),
        ("GET", "", "GetObject"),
        ("GET", "/media", "ListBucket"),
        ("DELETE", "", "DeleteObject"),
    ],
)
def test_start_up_stops_with_the_missing_permission(bucket, instance, method, ending, permission):
    bucket.weather.before = lambda verb, path: verb == method and path.endswith(ending) and (403, "AccessDenied")
    client = instance(VideoEngine, bucket.store, ready=False)
    wait_until(lambda: client.get("/ping").json()["phase"] == "failed")
    assert f"takes s3:{permission}" in client.get("/ping").text


def test_a_file_is_no_store(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=r"OMNI_SM_STORE=.*file cannot be used.*Not a directory"):
        opened(str(tmp_path / "file"))


@pytest.mark.parametrize("text", ["S3://b/p", "s3:/b/p", "s3://", "arn:aws:s3:::b", "https://b/p", '"s3://b/p"'])
def test_a_mistyped_bucket_does_not_become_a_directory(text):
    with pytest.raises(SettingsError, match="expected s3://BUCKET"):
        Settings.from_env({"OMNI_SM_STORE": text})


def test_callers_cannot_reach_the_store_where_the_prefixes_overlap(bucket, instance):
    client = instance(VideoEngine, bucket.store, OMNI_SM_S3_PREFIXES="s3://media")
    bucket.weather.clear()
    doubled = bucket.store.replace("/store", "//store")
    for uri in (f"{bucket.store}/compiled/x", f"{bucket.store}/", f"{doubled}/voices/x", f" {bucket.store}/x"):
        read = client.invoke(f"{JOBS}/sync", {"prompt": "a", "input_reference": uri})
        assert "OMNI_SM_STORE" in error_of(read, 403)
        for route in (JOBS, f"{JOBS}/sync"):
            assert "OMNI_SM_STORE" in error_of(client.invoke(route, {"prompt": "a"}, attributes=f"output={uri}"), 403)
    assert not [path for _, path in bucket.weather.calls if not path.endswith(records.WATCH)]
    beside = client.invoke(f"{JOBS}/sync", {"prompt": "a"}, attributes=f"output={bucket.store}front/a.mp4")
    assert beside.status_code == 200


def test_callers_cannot_reach_a_store_among_the_local_media(instance, tmp_path):
    client = instance(VideoEngine, str(tmp_path / "store"), SM_VLLM_ALLOWED_LOCAL_MEDIA_PATH=str(tmp_path))
    for folder, status in ((tmp_path, 200), (tmp_path / "store", 403)):
        (folder / "a.png").write_bytes(png())
        body = {"prompt": "a", "image_reference": (folder / "a.png").as_uri()}
        assert client.invoke(f"{JOBS}/sync", body).status_code == status


@pytest.fixture(params=sorted(folder.name for folder in SAMPLES.iterdir()))
def released(request, tmp_path):
    """Never change these samples. A new format adds a folder."""
    return str(shutil.copytree(SAMPLES / request.param, tmp_path / "store"))


def test_there_is_a_sample_of_todays_format():
    kinds = {folder.name + "/" for folder in (SAMPLES / f"format-{records.FORMAT}").iterdir()}
    assert kinds == {records.VOICES, records.JOBS, records.VIDEOS, records.COMPILED}


def test_released_voices_open_whole(instance, released):
    os.utime(Path(released, records.voice_key("gone")), (0, 0))
    client = instance(SpeechEngine, released)
    shared = {"consent": "form-17", "created_at": 1798300000}
    assert client.get(VOICES).json()["uploaded_voices"] == [
        {"name": "Vector", "file_size": 11, "mime_type": "application/json", "embedding_source": "direct"}
        | {"embedding_dim": 2, **shared},
        {"name": "Zoë B", "file_size": 8044, "mime_type": "audio/wav", "embedding_source": "audio"}
        | {"embedding_dim": None, "ref_text": "Good morning.", "speaker_description": "warm", **shared},
    ]
    assert client.invoke(SPEECH, {"voice": "zoë b"}).content == wav(1, 4000)
    assert client.invoke(SPEECH, {"voice": "vector"}).content == b"[0.5, -1.0]"
    assert client.invoke(SPEECH, {"voice": "gone"}).status_code == 400
    assert not Path(released, records.voice_key("gone")).exists()  # it was deleted long ago


def test_released_jobs_open_whole(instance, released, monkeypatch):
    monkeypatch.setattr("omni_sm_serve.gateway.jobs.heartbeats.Heartbeats._is_stable", True)
    client = instance(VideoEngine, released)
    running, done = client.get(JOBS).json()["data"]
    assert (running["prompt"], running["progress"], running["status"]) == ("a heron", 40, "failed")
    assert (done["prompt"], done["size"], done["status"]) == ("a fox", "96x64", "completed")
    assert client.get(f"{JOBS}/{done['id']}/content").content == b"a fox"


def test_released_compile_cache_opens_whole(released, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compile_cache, "fingerprint", lambda *_: "sample")
    variables = compile_cache.CompileCache(opened(released)).restore(Settings(), "0.28.0")
    assert Path(variables["TRITON_CACHE_DIR"], "kernel").read_text() == "code"
