"""Callers who leave the proxy, and OpenAI's SDK coming back after its own time-out."""

import asyncio
import concurrent.futures
import contextlib
import threading

import httpx
import openai
import pytest
from starlette.responses import JSONResponse, StreamingResponse

from omni_sm_serve import aws
from omni_sm_serve.proxy import calls
from omni_sm_serve.proxy.app import Proxy, Upstream
from omni_sm_serve.proxy.server import serving
from tests.support.media import png
from tests.support.servers import ATTRIBUTES, wait_until

IMAGES = "/v1/images/generations"
FIRST, RETRY = {"x-stainless-retry-count": "0"}, {"x-stainless-retry-count": "1"}


@pytest.fixture
def front(monkeypatch):
    """`front(target)` gives a proxy's URL. A call is kept for so long that only a test's own steps end it."""
    monkeypatch.setattr(calls, "SLACK_SECONDS", 100)
    with contextlib.ExitStack() as stack:
        yield lambda target: stack.enter_context(serving(Proxy(aws.Client(target), Upstream(str(target)), None), 0))


@pytest.fixture
def ended(engine):
    """Holds an event that is set when the engine's caller has left. No image is ever finished."""
    event = threading.Event()

    async def render(request, seen):
        await request.receive()
        event.set()
        return JSONResponse({})

    engine.handlers[IMAGES] = render
    return event


def impatient_sdk(url, engine):
    """Returns a client that times out until it has retried once. The engine answers only after that."""

    def on_request(request):
        if request.headers["x-stainless-retry-count"] == "1":
            wait_until(lambda: engine.seen)
            request.extensions["timeout"]["read"] = 30
            engine.gate.set()

    engine.gate.clear()
    http = openai.DefaultHttpxClient(event_hooks={"request": [on_request]})
    return openai.OpenAI(base_url=f"{url}/v1", api_key="k", timeout=openai.Timeout(30, read=0.2), http_client=http)


def leave(url, engine, headers):
    """Sends a request, and hangs up once the engine has it."""

    async def call():
        count = len(engine.seen)
        async with httpx.AsyncClient(verify=False, trust_env=False) as client:
            waiting = asyncio.create_task(client.post(url + IMAGES, json={"prompt": "a"}, headers=headers, timeout=30))
            await asyncio.to_thread(wait_until, lambda: len(engine.seen) > count)
            waiting.cancel()
            await asyncio.wait([waiting])

    asyncio.run(call())


def test_retry_of_a_form_joins_the_running_call(engine, target, front):
    with impatient_sdk(front(target), engine) as sdk:
        reply = sdk.images.with_raw_response.edit(image=("a.png", png(4, 4)), prompt="night")
        assert (reply.retries_taken, len(reply.parse().data), len(engine.seen)) == (1, 1, 1)


def test_retry_joins_a_stream_that_has_not_begun(engine, front):
    events = iter(['data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'])
    engine.reply("/invocations", StreamingResponse(events, media_type="text/event-stream"))
    with impatient_sdk(front(engine.url), engine) as sdk:
        with sdk.chat.completions.create(model="base", messages=[], stream=True) as stream:
            assert [chunk.choices[0].delta.content for chunk in stream] == ["Hi"]
        assert len(engine.seen) == 1


def test_only_its_own_retry_gets_a_call_and_only_once(engine, client, front):
    url, own = front(client.url), {"Authorization": "Bearer a", ATTRIBUTES: "tenant=acme"}
    engine.gate.clear()
    leave(url, engine, own | FIRST)
    engine.gate.set()
    with httpx.Client(base_url=url, verify=False, trust_env=False) as caller:

        def generations(headers, path=IMAGES, prompt="a"):
            before = len(engine.seen)
            caller.post(path, json={"prompt": prompt}, headers=own | headers).raise_for_status()
            return len(engine.seen) - before

        others = ({}, FIRST, RETRY | {"Authorization": "Bearer b"}, RETRY | {ATTRIBUTES: "tenant=other"})
        assert [generations(headers) for headers in others] == [1, 1, 1, 1]
        assert (generations(RETRY, prompt="b"), generations(RETRY, f"{IMAGES}?tenant=acme")) == (1, 1)
        assert (generations(RETRY), generations(RETRY)) == (0, 1)


def test_a_call_whose_caller_still_waits_is_never_shared(engine, front):
    url = front(engine.url) + IMAGES
    engine.gate.clear()
    with concurrent.futures.ThreadPoolExecutor() as pool, httpx.Client(verify=False, trust_env=False) as caller:
        replies = []
        for headers in (FIRST, FIRST, RETRY):
            replies.append(pool.submit(caller.post, url, json={"prompt": "a"}, headers=headers, timeout=30))
            wait_until(lambda: len(engine.seen) == len(replies))
        engine.gate.set()
        assert [reply.result().status_code for reply in replies] == [200] * 3


@pytest.mark.parametrize("headers", [{}, FIRST | {"x-stainless-read-timeout": "600"}], ids=["browser", "cancelled"])
def test_caller_who_will_not_retry_ends_the_call_at_once(engine, client, front, ended, headers):
    leave(front(client.url), engine, headers)
    assert ended.wait(30)


def test_call_ends_when_no_retry_comes(engine, client, front, ended, monkeypatch):
    url = front(client.url)
    monkeypatch.setattr(calls, "SLACK_SECONDS", 0)
    leave(url, engine, FIRST)
    assert ended.wait(30)
