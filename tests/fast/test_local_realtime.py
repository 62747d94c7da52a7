"""Unmodified boto3 against `local`: InvokeEndpoint and InvokeEndpointWithResponseStream."""

import asyncio
import contextlib
import threading

import httpx
import pytest
from botocore.exceptions import ClientError, EventStreamError
from starlette.responses import Response, StreamingResponse

from omni_sm_serve.engine.process import free_port
from tests.support.fake_engine import opened
from tests.support.sagemaker import local_sagemaker, runtime_client

OPERATIONS = ["invoke_endpoint", "invoke_endpoint_with_response_stream"]
CALL = {"EndpointName": "my-endpoint", "Body": b"{}"}


@pytest.fixture
def connect(engine):
    """`connect(**limits)` gives a boto3 client. The fake engine plays the container."""
    with contextlib.ExitStack() as stack:

        def connect(url=engine.url, **limits):
            stack.enter_context(local_sagemaker(url, **limits))
            return runtime_client()

        yield connect


def refusal(call, **request):
    with pytest.raises(ClientError) as caught:
        call(**CALL | request)
    reply = caught.value.response
    return reply["Error"]["Code"], reply["ResponseMetadata"]["HTTPStatusCode"], reply


@pytest.mark.parametrize("operation", OPERATIONS)
def test_only_the_members_of_the_api_pass_in_either_direction(engine, connect, operation):
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "took=3", "Retry-After": "1"}
    engine.reply("/invocations", Response(b"sound", headers=headers, media_type="audio/wav"))
    runtime = connect()
    runtime.meta.events.register("before-sign.*.*", lambda request, **_: request.headers.add_header("X-Mine", "1"))
    reply = getattr(runtime, operation)(
        **CALL, ContentType="application/json", Accept="audio/*", CustomAttributes="route=/x", InferenceId="id-1"
    )
    assert engine.last.body == b"{}"
    assert engine.last.headers == {
        "host": engine.url.removeprefix("http://"),
        "content-length": "2",
        "content-type": "application/json",
        "accept": "audio/*",
        "x-amzn-sagemaker-custom-attributes": "route=/x",
        "x-amzn-sagemaker-inference-id": "id-1",
    }
    assert (reply["ContentType"], reply["CustomAttributes"]) == ("audio/wav", "took=3")
    assert "retry-after" not in reply["ResponseMetadata"]["HTTPHeaders"]
    reply["Body"].close()


def test_no_content_type_is_made_up(engine, connect):
    connect().invoke_endpoint(**CALL)
    assert engine.last.headers.keys() == {"host", "content-length"}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_container_error_is_a_model_error_cut_to_2048_characters(engine, connect, operation):
    engine.reply("/invocations", Response("é" * 5000, 429))
    code, status, reply = refusal(getattr(connect(), operation))
    assert (code, status, reply["OriginalStatusCode"]) == ("ModelError", 424, 429)
    assert reply["OriginalMessage"] == "é" * 2048
    assert len(reply["Error"]["Message"]) == 2048


def test_bad_members_never_reach_the_container(engine, connect):
    runtime = connect()
    for request, hint in [
        ({"CustomAttributes": "a" * 1025}, "1024"),
        ({"CustomAttributes": "voice=é"}, "Custom-Attributes"),
        ({"InferenceId": "a" * 65}, "64"),
        ({"EndpointName": "under_score"}, "EndpointName"),
        ({"InferenceComponentName": "ink"}, "no components"),
    ]:
        for operation in OPERATIONS:
            code, status, reply = refusal(getattr(runtime, operation), **request)
            assert (code, status) == ("ValidationError", 400)
            assert hint in reply["Error"]["Message"]
    assert not engine.seen


def test_payload_limit_holds_to_the_byte_in_both_directions(engine, connect):
    runtime, most = connect(), b"x" * 6_291_456
    engine.reply("/invocations", Response(most))
    assert runtime.invoke_endpoint(**CALL | {"Body": most})["Body"].read() == most
    for operation in OPERATIONS:
        assert refusal(getattr(runtime, operation), Body=most + b"x")[0] == "ValidationError"
    assert len(engine.seen) == 1
    engine.reply("/invocations", Response(most + b"x"))
    assert "payload limit" in refusal(runtime.invoke_endpoint)[2]["OriginalMessage"]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_silent_container_times_out(engine, connect, operation):
    engine.gate.clear()
    code, _, reply = refusal(getattr(connect(timeout=0.05), operation))
    assert (code, reply["OriginalStatusCode"]) == ("ModelError", 0)
    assert "timed out" in reply["OriginalMessage"]


def test_absent_container_is_named(connect):
    url = f"http://127.0.0.1:{free_port()}"
    assert url in refusal(connect(url).invoke_endpoint)[2]["OriginalMessage"]


def test_unknown_operation(connect):
    reply = httpx.get(f"{connect().meta.endpoint_url}/ping", trust_env=False)
    assert (reply.status_code, reply.headers["x-amzn-errortype"]) == (404, "UnknownOperationException")


def stream(engine, runtime, rest):
    """Starts a stream, and returns its events after the first. `rest()` is the container's last chunk."""

    async def chunks():
        yield b"first"
        yield await rest()

    engine.reply("/invocations", StreamingResponse(chunks()))
    body = runtime.invoke_endpoint_with_response_stream(**CALL)["Body"]
    events = iter(body)
    assert next(events) == {"PayloadPart": {"Bytes": b"first"}}

    def remainder():
        with contextlib.closing(body):
            yield from events

    return remainder()


def test_parts_arrive_before_the_reply_is_complete_and_may_exceed_the_payload_limit(engine, connect):
    go = threading.Event()

    async def rest():
        await opened(go)
        return b"x" * 200_000

    events = stream(engine, connect(payload_bytes=10), rest)
    go.set()
    assert b"".join(event["PayloadPart"]["Bytes"] for event in events) == b"x" * 200_000


def test_broken_stream_does_not_end_as_if_complete(engine, connect):
    async def crash():
        raise RuntimeError("the model died")

    with pytest.raises(EventStreamError, match=r"ModelStreamError.*closed the connection"):
        list(stream(engine, connect(), crash))


def test_stream_has_a_time_limit(engine, connect):
    with pytest.raises(EventStreamError, match=r"ModelStreamError.*did not finish"):
        list(stream(engine, connect(stream_timeout=0.5), asyncio.Event().wait))


def test_caller_who_leaves_a_stream_frees_the_container(engine, connect):
    freed = threading.Event()

    async def chunks():
        try:
            yield b"first"
            await asyncio.Event().wait()
        finally:
            freed.set()

    engine.reply("/invocations", StreamingResponse(chunks()))
    connect().invoke_endpoint_with_response_stream(**CALL)["Body"].close()
    assert freed.wait(10)


@pytest.mark.parametrize("member", ["TargetModel", "TargetContainerHostname"])
def test_other_targets_are_refused(engine, connect, member):
    code, _, reply = refusal(connect().invoke_endpoint, **{member: "ink"})
    assert code == "ValidationError"
    assert "one container" in reply["Error"]["Message"]
    assert not engine.seen
