"""A browser's CORS preflight carries no key and no body, and the engine answers it."""

import pytest
from starlette.responses import Response

from tests.support.servers import error_of

IMAGES = "/v1/images/generations"
PREFLIGHT = {"Origin": "http://app.example", "Access-Control-Request-Method": "POST"}


@pytest.mark.parametrize("route", [IMAGES, "/v1/images/edits", "/v1/videos", "/v1/audio/voices", "/v1/models"])
def test_preflight_reaches_the_engine_without_a_key(start, engine, route):
    client = start(SM_VLLM_API_KEY="k")
    engine.reply(route, Response("OK", headers={"Access-Control-Allow-Origin": "*"}))
    reply = client.options(route, headers=PREFLIGHT)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "*")
    assert (engine.last.method, engine.last.path, engine.last.body) == ("OPTIONS", route, b"")
    assert engine.last.headers["origin"] == PREFLIGHT["Origin"]


def test_only_the_preflight_needs_no_key(start, engine):
    client = start(SM_VLLM_API_KEY="k")
    error_of(client.post(IMAGES, json={"prompt": "a fox"}, headers=PREFLIGHT), 401)
    assert engine.seen == []


@pytest.mark.parametrize(("route", "status"), [("/v1/omni/sleep", 403), ("/v1/nothing", 404)])
def test_preflight_opens_no_closed_route(client, engine, route, status):
    error_of(client.options(route, headers=PREFLIGHT), status)
    assert engine.seen == []
