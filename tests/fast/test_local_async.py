"""Unmodified boto3 against `local`: InvokeEndpointAsync, with moto's S3."""

import pytest
from starlette.responses import Response, StreamingResponse

from omni_sm_serve.aws import features
from omni_sm_serve.local import limits
from tests.support.sagemaker import BUCKET, local_s3, local_sagemaker, outcome, runtime_client, skip_without
from tests.support.servers import wait_until

INPUT = f"s3://{BUCKET}/in.json"


@pytest.fixture(scope="module")
def s3():
    with local_s3() as client:
        client.put_object(Bucket=BUCKET, Key="in.json", Body=b'{"input": "from S3"}')
        yield client


@pytest.fixture
def runtime(s3, engine):
    with local_sagemaker(engine.url, payload_bytes=4):
        yield runtime_client()


def failure_of(s3, accepted):
    kind, found = outcome(s3, accepted)
    assert kind == "failure"
    return found["Body"].read().decode()


def test_call_is_accepted_at_once_and_its_result_lands_in_s3_whatever_the_payload_limit(s3, engine, runtime):
    engine.reply("/invocations", Response(b"a video", media_type="video/mp4"))
    engine.gate.clear()
    accepted = runtime.invoke_endpoint_async(
        EndpointName="e", InputLocation=INPUT, ContentType="application/json", CustomAttributes="route=/x"
    )
    engine.gate.set()
    kind, found = outcome(s3, accepted)
    assert (kind, found["ContentType"], found["Body"].read()) == ("output", "video/mp4", b"a video")
    assert engine.last.body == b'{"input": "from S3"}'
    assert engine.last.headers["content-type"] == "application/json"
    assert engine.last.headers["x-amzn-sagemaker-custom-attributes"] == "route=/x"
    assert engine.last.headers["x-amzn-sagemaker-inference-id"] == accepted["InferenceId"]


def test_inline_body_and_a_chosen_name(s3, engine, runtime):
    skip_without(features.INLINE_ASYNC)
    accepted = runtime.invoke_endpoint_async(
        EndpointName="e", Body=b"inline", InferenceId="mine", S3OutputPathExtension="a/b", Filename="c.mp4"
    )
    assert (accepted["InferenceId"], accepted["OutputLocation"]) == ("mine", f"s3://{BUCKET}/async/output/a/b/c.mp4")
    assert (outcome(s3, accepted)[0], engine.last.body) == ("output", b"inline")


def test_container_error_lands_in_s3_and_is_not_retried(s3, engine, runtime):
    engine.reply("/invocations", Response("The queue is full.", 429))
    assert failure_of(s3, runtime.invoke_endpoint_async(EndpointName="e", InputLocation=INPUT)) == "The queue is full."
    assert len(engine.seen) == 1


def test_streamed_reply_is_a_failure(s3, engine, runtime):
    engine.reply("/invocations", StreamingResponse(iter([b"a", b"b"])))
    assert "Content-Length" in failure_of(s3, runtime.invoke_endpoint_async(EndpointName="e", InputLocation=INPUT))


def test_missing_or_oversized_input_is_a_failure(s3, engine, runtime, monkeypatch):
    monkeypatch.setattr(limits, "ASYNC_INPUT_BYTES", 5)
    for location, hint in (
        (f"s3://{BUCKET}/absent", "NoSuchKey"),
        (INPUT, "the limit is 5"),
        ("s3://a b/k", "not an S3 location"),
    ):
        assert hint in failure_of(s3, runtime.invoke_endpoint_async(EndpointName="e", InputLocation=location))
    assert not engine.seen


def test_invocation_times_out_and_queued_request_expires(s3, engine, runtime, monkeypatch):
    engine.gate.clear()
    accepted = runtime.invoke_endpoint_async(EndpointName="e", InputLocation=INPUT, InvocationTimeoutSeconds=1)
    for _ in range(limits.ASYNC_CONCURRENCY):
        runtime.invoke_endpoint_async(EndpointName="e", InputLocation=INPUT)
    monkeypatch.setattr(limits, "ASYNC_TTL_SECONDS", 0.01)
    assert "expired" in failure_of(s3, runtime.invoke_endpoint_async(EndpointName="e", InputLocation=INPUT))
    assert "timed out" in failure_of(s3, accepted)


def test_bad_requests_are_refused_at_once(runtime):
    skip_without(features.INLINE_ASYNC)
    for request, hint in [
        ({}, "either"),
        ({"Body": b"{}", "InputLocation": INPUT}, "not both"),
        ({"Body": b"x" * 128_001}, "128,000"),
        ({"InputLocation": "/tmp/in.json"}, "InputLocation"),
        ({"Body": b"{}", "InvocationTimeoutSeconds": 3601}, "3600"),
        ({"Body": b"{}", "Filename": "a/b"}, "Filename"),
    ]:
        with pytest.raises(runtime.exceptions.ValidationError, match=hint):
            runtime.invoke_endpoint_async(EndpointName="e", **request)


def test_without_an_output_location_results_go_to_the_bucket_of_the_input(s3, engine):
    skip_without(features.INLINE_ASYNC)
    with local_sagemaker(engine.url, async_output=None):
        runtime = runtime_client()
        accepted = runtime.invoke_endpoint_async(EndpointName="e", InputLocation=INPUT)
        assert accepted["OutputLocation"].startswith(f"s3://{BUCKET}/async/output/")
        assert outcome(s3, accepted)[0] == "output"
        with pytest.raises(runtime.exceptions.ValidationError, match="--async-output"):
            runtime.invoke_endpoint_async(EndpointName="e", Body=b"{}")
        with pytest.raises(runtime.exceptions.ValidationError, match="not an S3 location"):
            runtime.invoke_endpoint_async(EndpointName="e", InputLocation="s3://a b/k")


def test_result_that_cannot_be_stored_is_logged(s3, engine, logged):
    with local_sagemaker(engine.url, async_output="s3://absent"):
        runtime_client().invoke_endpoint_async(EndpointName="e", InputLocation=INPUT)
        wait_until(lambda: "could not be written to S3" in logged.text)
    assert "NoSuchBucket" in logged.text
