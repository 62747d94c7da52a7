"""Which addresses a caller's URL may lead to. Every connection goes to the test's own server on loopback."""

import json

import pytest
from starlette.responses import RedirectResponse, Response

from omni_sm_serve.gateway.request.media import addresses
from tests.support.fake_engine import AUTOREGRESSIVE, KNOWN, FakeEngine
from tests.support.files import OWN_HOST
from tests.support.media import data_url, png
from tests.support.servers import closing_of, error_of, run_app

EDITS, SYNC = "/v1/images/edits", "/v1/videos/sync"
WAYS = {
    EDITS: lambda url: {"image": url},
    SYNC: lambda url: {"extra_params": {"control": {"image_path": url}}},
    "/v1/responses": lambda url: {"input": [{"content": [{"type": "input_image", "image_url": url}]}]},
    "/v1/messages": lambda url: {"messages": [{"content": [{"type": "image", "source": {"url": url}}]}]},
}


@pytest.fixture
def site():
    site = FakeEngine()
    site.reply("/image", Response(png()))
    with run_app(site) as site.url:
        site.port = site.url.rpartition(":")[2]
        yield site


@pytest.fixture
def names(monkeypatch):
    """Replaces the resolver: each lookup of a name takes its next answer. Only the test's server counts as public."""
    names = {}

    async def resolve(host):
        return names[host].pop(0) if names.get(host) else []

    monkeypatch.setattr(addresses, "resolve", resolve)
    monkeypatch.setattr(addresses, "is_public", lambda address: address == "127.0.0.1")
    return names


@pytest.mark.parametrize(
    "address",
    [
        "0.0.0.0",
        "10.1.2.3",
        "100.64.0.1",
        "127.0.0.2",
        "169.254.169.254",
        "172.16.0.1",
        "192.0.0.170",
        "192.168.1.1",
        "224.0.0.1",
        "240.0.0.1",
        "::",
        "::1",
        "::ffff:10.0.0.1",
        "::10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
        "fd00:ec2::254",
        "fe80::1",
        "fec0::1",
        "ff02::1",
    ],
)
def test_address_is_not_public(address):
    assert not addresses.is_public(address)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:4700::1111", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"])
def test_address_is_public(address):
    assert addresses.is_public(address)


@pytest.mark.parametrize("route", WAYS)
def test_own_machine_is_refused_in_any_spelling_and_the_error_reveals_nothing(client, engine, site, route):
    hosts = ["127.0.0.1", "localhost", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]", "user@127.0.0.1"]
    urls = [f"http://{host}:{site.port}/{name}" for host in hosts for name in ("image", "absent")]
    assert (
        len({error_of(client.invoke(route, WAYS[route](url)), 403) for url in [*urls, " " * 5000 + urls[0].upper()]})
        == 1
    )
    assert site.seen == engine.seen == []


def test_socket_is_guarded_too(client, site):
    with client.socket("/v1/audio/speech/stream") as websocket:
        websocket.send(json.dumps({"type": "session.config", "ref_audio": f"{site.url}/image"}))
        assert closing_of(websocket)[1] == 1008
    assert site.seen == []


@pytest.mark.parametrize("route", WAYS)
def test_engine_gets_the_file_and_never_the_url(start, engine, site, route):
    assert start(**OWN_HOST).invoke(route, WAYS[route](f"{site.url}/image")).status_code == 200
    assert (png() in engine.last.body or data_url(png()).encode() in engine.last.body, len(site.seen)) == (True, 1)
    assert site.url.encode() not in engine.last.body


def test_url_in_a_field_that_nothing_reads_is_neither_fetched_nor_passed_on(start, engine, site):
    engine.profile = KNOWN
    assert start().invoke(EDITS, {"image": data_url(png()), "callback_url": site.url}).status_code == 200
    assert (site.seen, site.url.encode() in engine.last.body) == ([], False)


def test_connection_goes_to_the_address_that_was_judged(client, site, names):
    names["media.test"] = [["127.0.0.1"], ["127.0.0.2"]]
    assert client.invoke(EDITS, {"image": f"http://media.test:{site.port}/image"}).status_code == 200
    assert (site.last.headers["host"], names["media.test"]) == (f"media.test:{site.port}", [["127.0.0.2"]])


@pytest.mark.parametrize("second", [["127.0.0.2"], ["127.0.0.1", "127.0.0.2"], []])
def test_every_redirect_is_judged_anew(start, engine, site, names, second):
    engine.profile, names["media.test"] = AUTOREGRESSIVE, [["127.0.0.1"], second]
    site.reply("/moved", RedirectResponse("/image"))
    client = start(VLLM_MEDIA_URL_ALLOW_REDIRECTS="1")
    assert "public" in error_of(client.invoke(EDITS, {"image": f"http://media.test:{site.port}/moved"}), 403)
    assert [seen.path for seen in site.seen] == ["/moved"]


def test_links_in_a_conversation_that_are_only_text_stay_text(start, engine, site):
    engine.profile, url = AUTOREGRESSIVE, f"{site.url}/image"
    cited = {"role": "assistant", "content": url, "annotations": [{"url_citation": {"url": url}}]}
    body = {"messages": [cited], "documents": [{"url": url}], "chat_template_kwargs": {"source_url": url}}
    assert start().invoke("/v1/chat/completions", body).status_code == 200
    assert (engine.last.fields, site.seen) == (body, [])
