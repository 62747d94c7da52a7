"""Tenants: how they are named, and that their voices, jobs and links are their own, with and without a store."""

import json
import time
from urllib.parse import parse_qs, urlsplit

import httpx
import openai
import pytest
from starlette.responses import JSONResponse
from typer.testing import CliRunner

from omni_sm_serve import aws
from omni_sm_serve.cli import app
from omni_sm_serve.errors import InvocationError
from omni_sm_serve.gateway import links
from omni_sm_serve.gateway.jobs import stored_jobs
from omni_sm_serve.protocol import limits
from omni_sm_serve.proxy.app import Proxy, Upstream
from omni_sm_serve.proxy.server import serving
from omni_sm_serve.store import open_store
from tests.support.media import b64, png, wav
from tests.support.servers import closing_of, error_of, request_lines, wait_until
from tests.support.speech import say
from tests.support.stateful_engine import JOBS, SPEECH, VOICES, SpeechEngine, VideoEngine

IMAGES = "/v1/images/generations"
LINES = {"content-type": "application/jsonlines"}
SAMPLES = {"a": wav(1, 8000), "b": wav(1.5, 8000), None: wav(2, 8000)}


class ListingEngine(VideoEngine):
    async def _render(self, request, seen):
        if (seen.method, seen.path) != ("GET", JOBS):
            return await super()._render(request, seen)
        return JSONResponse({"data": [{"id": job, "prompt": prompt} for job, prompt in self.jobs.items()]})


@pytest.fixture(params=["none", "s3", "directory"])
def store(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket").store
    return "" if request.param == "none" else str(tmp_path / "store")


def call(client, tenant, route, body=None, method=None):
    attributes = [f"{name}={value}" for name, value in (("tenant", tenant), ("method", method)) if value]
    return client.invoke(route, body, attributes=",".join(attributes))


def upload(client, tenant, name):
    return call(client, tenant, VOICES, {"name": name, "consent": "c", "audio_sample": b64(SAMPLES[tenant])})


@pytest.mark.parametrize(
    "attributes",
    [
        *(
            "tenant=acme inc",
            "tenant=acme,inc",
            'tenant="acme inc"',
            "tenant=acme'",
            "tenant=a/b",
            "tenant=..",
            "tenant=",
        ),
        *("tenant: acme", '{"tenant": "acme"}', "tenant=a,tenant=b", "tenant=acm%65", f"tenant={'a' * 65}"),
    ],
)
def test_unclear_tenant_is_refused_and_never_taken_for_another(client, engine, attributes):
    assert "tenant" in error_of(client.invoke(IMAGES, {}, attributes=attributes), 400)
    assert not engine.seen


def test_every_way_to_name_a_tenant_reaches_the_log(client, logged, tmp_path, monkeypatch):
    client.invoke(IMAGES, {}, attributes='Tenant = "attribute"; trace=1')
    client.invoke(f"{IMAGES}?tenant=route", {})
    client.post(f"{IMAGES}?tenant=query", json={})
    with client.socket("/v1/realtime?tenant=socket"):
        pass
    request_lines(logged, 4)
    with aws.Client(client.url, tenant="connect").connect("/v1/realtime"):
        pass
    request_lines(logged, 5)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text('{"tenant": "line"}')
    (tmp_path / "plain.jsonl").write_text("{}")
    for words in (
        ["invoke", client.url, IMAGES, "--tenant", "invoke"],
        ["batch", client.url, IMAGES, "in.jsonl", "--out", "out"],
        ["batch", client.url, IMAGES, "plain.jsonl", "--out", "out2", "--tenant", "batch"],
    ):
        assert CliRunner().invoke(app, words).exit_code == 0
    with serving(Proxy(aws.Client(client.url, tenant="proxy"), Upstream("any"), None), 0) as url:
        assert httpx.post(url + IMAGES, json={}, trust_env=False).status_code == 200
        assert "Two tenants" in httpx.post(f"{url}{IMAGES}?tenant=other", json={}, trust_env=False).text
    client.post("/invocations", json={"route": IMAGES, "tenant": "record"}, headers=LINES)
    named = [line["tenant"] for line in request_lines(logged, 12) if line["tenant"] and line["status"] != 400]
    assert named == "attribute route query socket connect invoke line batch proxy record".split()  # noqa: SIM905
    with pytest.raises(InvocationError, match="not a tenant's name"):
        aws.Client(client.url, tenant="a,adapter=ink")


def test_required_tenant(start, engine):
    client = start(OMNI_SM_REQUIRE_TENANT="true")
    for refused in (
        client.invoke(IMAGES, {}),
        client.get(VOICES),
        client.get(JOBS),
        client.post("/invocations", json={}),
    ):
        assert "OMNI_SM_REQUIRE_TENANT" in error_of(refused, 400)
    with client.socket("/v1/realtime") as websocket:
        assert "Name a tenant" in closing_of(websocket)[2]
    records = "\n".join(json.dumps({"route": IMAGES, **more}) for more in ({}, {"tenant": "a"}))
    lines = client.post("/invocations", content=records, headers=LINES).text.splitlines()
    assert [json.loads(line)["status"] for line in lines] == [400, 200]
    assert (client.get("/v1/models").status_code, len(engine.seen)) == (200, 1)


def test_voices_belong_to_their_tenant(instance, store):
    client = instance(SpeechEngine, store)
    for tenant in SAMPLES:
        assert [upload(client, tenant, name).status_code for name in ("anna", f"only-{tenant}")] == [200, 200]
    for tenant, sample in SAMPLES.items():
        own = f"only-{tenant}".lower()
        assert call(client, tenant, SPEECH, {"input": "Hi.", "voice": "Anna"}).content == sample
        assert call(client, tenant, SPEECH, {"input": "Hi.", "voice": "ryan"}).content == b"Ryan"
        listing = call(client, tenant, VOICES, method="GET").json()
        assert (sorted(listing["voices"]), len(listing["uploaded_voices"])) == (["anna", own, "ryan"], 2)
        for other in (f"only-{name}".lower() for name in SAMPLES if name != tenant):
            said = error_of(call(client, tenant, SPEECH, {"input": "Hi.", "voice": other}), 400)
            unknown = error_of(call(client, tenant, SPEECH, {"input": "Hi.", "voice": "nobody"}), 400)
            assert (said, "only" in unknown) == (unknown.replace("nobody", other), False)
            call(client, tenant, f"{VOICES}/{other}", method="DELETE")
    assert call(client, "a", f"{VOICES}/anna", method="DELETE").status_code == 200
    assert "cannot be changed" in error_of(upload(client, "a", "ryan"), 400)
    for tenant, name in (("a", "only-a"), ("b", "only-b"), ("b", "anna"), (None, "only-none"), (None, "anna")):
        assert call(client, tenant, SPEECH, {"input": "Hi.", "voice": name}).content == SAMPLES[tenant]
    for tenant, spoken in (("b", True), ("a", False)):
        with client.socket(f"{SPEECH}/stream?tenant={tenant}") as websocket:
            assert bool(say(websocket, {"voice": "only-b"}, "Hi.")[1]) is spoken
        batch = call(client, tenant, f"{SPEECH}/batch", {"items": [{"input": "Hi.", "voice": "only-b"}]})
        assert batch.json()["succeeded"] == spoken


def test_tenant_in_the_body_of_something_that_is_kept_is_refused(instance):
    body = {"name": "anna", "consent": "c", "audio_sample": b64(wav()), "tenant": "a"}
    assert "tenant=acme" in error_of(instance(SpeechEngine, "").invoke(VOICES, body), 400)


def test_jobs_belong_to_their_tenant(instance, store, logged):
    client = instance(ListingEngine, store)
    client.engine.holding = True
    jobs = {tenant: call(client, tenant, JOBS, {"prompt": f"of {tenant}"}).json()["id"] for tenant in ("a", "b", None)}
    for tenant, job in jobs.items():
        assert [video["id"] for video in call(client, tenant, JOBS, method="GET").json()["data"]] == [job]
    for tenant in ("b", None) if store else ("b",):  # the fake engine has no 404
        for route, method in (("", "GET"), ("/content", "GET"), ("", "DELETE")):
            assert error_of(call(client, tenant, f"{JOBS}/{jobs['a']}{route}", method=method), 404)
    assert jobs["a"] not in client.engine.jobs
    client.engine.holding = False
    wait_until(lambda: call(client, "a", f"{JOBS}/{jobs['a']}/content").content == b"of a")
    submitted = aws.Client(client.url).submit(JOBS, {"prompt": "later"}, attributes="tenant=b")
    assert aws.Client(client.url).resume(submitted.token).result().media[0].data == b"later"
    with pytest.raises(InvocationError, match="Two tenants"):
        aws.Client(client.url, tenant="a").resume(submitted.token).result()
    ended = {line["id"]: line["tenant"] for line in request_lines(logged, 3 + bool(store), "video job")}
    assert (ended[jobs["a"]], ended[submitted.id]) == ("a", "b")


def test_one_tenants_jobs_leave_room_for_anothers(instance):
    client = instance(VideoEngine, "", OMNI_SM_MAX_QUEUE="4")
    client.engine.holding = True
    statuses = [call(client, tenant, JOBS, {"prompt": tenant}).status_code for tenant in "aaaaabbb"]
    assert statuses == [200] * 4 + [429, 200, 200, 429]
    client.engine.holding = False
    wait_until(lambda: len(client.engine.begun) == 6)
    assert "".join(client.engine.begun) == "aaabab"


def test_expired_jobs_of_tenants_are_removed(instance, location, monkeypatch):
    monkeypatch.setattr(stored_jobs, "SWEEP_SECONDS", 0.1)
    client, kept = instance(VideoEngine, location, VLLM_OMNI_SERVER_STORAGE__FILE_TTL="2"), open_store(f"{location}/")
    call(client, "a", JOBS, {"prompt": "a"})
    wait_until(lambda: kept.entries("tenant-videos/a/"))
    assert (len(kept.entries("tenant-jobs/")), kept.entries("jobs/")) == (1, [])
    wait_until(lambda: not kept.entries("tenant-videos/") + kept.entries("tenant-jobs/"))


def test_url_gives_a_presigned_link_to_the_tenants_result_until_it_expires(start, engine, bucket, monkeypatch):
    monkeypatch.setattr(links, "SWEEP_SECONDS", 0.1)
    images = [png(seed=seed) for seed in range(2)]
    engine.reply(IMAGES, JSONResponse({"data": [{"b64_json": b64(image)} for image in images]}))
    client = start(OMNI_SM_STORE=bucket.store)
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="x", default_query={"tenant": "a"}) as sdk:
        urls = [image.url for image in sdk.images.generate(prompt="a", n=2, response_format="url").data]
    assert "response_format" not in engine.last.fields
    assert [httpx.get(url, trust_env=False).content for url in urls] == images
    query = parse_qs(urlsplit(urls[0]).query)
    assert (query["X-Amz-Expires"], query["response-content-type"]) == (["3600"], ["image/png"])
    assert "/tenant-links/a/" in urls[0]
    for route in (SPEECH, f"{JOBS}/sync"):
        [link] = client.invoke(route, {"prompt": "a", "response_format": "url"}).json()["data"]
        assert httpx.get(link["url"], trust_env=False).content == client.invoke(route, {"prompt": "a"}).content
        assert link["expires_at"] == pytest.approx(time.time() + 3600, abs=60)
    assert "stream" in error_of(client.invoke(IMAGES, {"response_format": "url", "stream": True}), 400)
    assert error_of(client.invoke(IMAGES, {}, attributes="output=link"), 400)
    kept = open_store(f"{bucket.store}/")
    assert (len(kept.entries("links/")), len(kept.entries("tenant-links/a/"))) == (2, 2)
    monkeypatch.setattr(limits, "LINK_SECONDS", 0)
    wait_until(lambda: not kept.entries("links/") + kept.entries("tenant-links/"))


def test_url_needs_a_store_in_s3(start, tmp_path):
    client = start(OMNI_SM_STORE=str(tmp_path / "store"))
    assert "OMNI_SM_STORE in S3" in error_of(client.invoke(IMAGES, {"response_format": "url"}), 400)
