import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer
from starlette.responses import JSONResponse, Response

from tests.support.fake_engine import FakeEngine
from tests.support.media import b64, data_url, png, wav
from tests.support.servers import error_of, run_app
from tests.support.speech import say

SYNC, IMAGES, SPEECH = "/v1/videos/sync", "/v1/images/generations", "/v1/audio/speech"


@pytest.fixture(scope="module")
def s3_url():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3_url)
    s3 = boto3.client("s3")
    s3.bucket = uuid.uuid4().hex
    s3.root = f"s3://{s3.bucket}/media"
    s3.create_bucket(Bucket=s3.bucket)
    return s3


def put(s3, name, data):
    s3.put_object(Bucket=s3.bucket, Key=f"media/{name}", Body=data)
    return f"{s3.root}/{name}"


def test_reference_works_in_any_media_field(start, engine, s3):
    client, large = start(OMNI_SM_S3_PREFIXES=s3.root), png(700, 700)
    small_uri, large_uri, voice = put(s3, "a b.png", png()), put(s3, "large", large), put(s3, "voice", wav())
    client.invoke(SYNC, {"image_reference": {"image_url": large_uri}})
    assert engine.last.fields["input_reference"].data == large
    client.invoke("/v1/images/edits", data={"image": [small_uri, large_uri], "mask": small_uri})
    assert [part.data for _, part in engine.last.parts] == [png(), large, png()]
    client.invoke(SPEECH, {"input": voice, "ref_audio": voice})
    assert engine.last.fields == {"input": voice, "ref_audio": data_url(wav(), "audio/wav")}
    client.invoke(None, {"messages": [{"content": [{"type": "image_url", "image_url": {"url": large_uri}}]}]})
    assert engine.last.fields["messages"][0]["content"][0]["image_url"]["url"] == data_url(large)
    with client.socket(f"{SPEECH}/stream") as websocket:
        say(websocket, {"ref_audio": voice}, "Hi.")
    assert engine.last.fields["ref_audio"] == data_url(wav(), "audio/wav")


def test_output_stores_the_result(start, engine, s3):
    client = start(OMNI_SM_S3_PREFIXES=s3.root)

    def stored(route, location):
        outputs = client.invoke(route, {}, attributes=f"output={s3.root}/{location}").json()["outputs"]
        for output in outputs:
            key = output["location"].removeprefix(f"s3://{s3.bucket}/")
            found = s3.get_object(Bucket=s3.bucket, Key=key)
            assert (found["ContentType"], found["ContentLength"]) == (output["content_type"], output["size"])
            yield key, output["content_type"], found["Body"].read()

    engine.reply(SYNC, Response(b"mp4" * 500_000, media_type="video/mp4"))
    assert list(stored(SYNC, "clip.mp4")) == [("media/clip.mp4", "video/mp4", b"mp4" * 500_000)]
    assert next(stored(SPEECH, ""))[0].endswith(".wav")
    engine.reply(IMAGES, JSONResponse({"data": [{"b64_json": b64(png(seed=seed))} for seed in (0, 1)]}))
    assert list(stored(IMAGES, "x.png")) == [(f"media/x-{seed}.png", "image/png", png(seed=seed)) for seed in (0, 1)]


def test_refusals_come_before_the_engine(start, engine, s3):
    client = start(OMNI_SM_S3_PREFIXES=s3.root, OMNI_SM_MAX_BODY_MB="1")
    for uri in (f"{s3.root}-private/a", f"{s3.root}/../a", f"s3://{s3.bucket}x/media/a"):
        assert "OMNI_SM_S3_PREFIXES" in error_of(client.invoke(SYNC, {"input_reference": uri}), 403)
        assert "OMNI_SM_S3_PREFIXES" in error_of(client.invoke(SYNC, {}, attributes=f"output={uri}"), 403)
    error_of(start().invoke(SYNC, {"input_reference": f"{s3.root}/a"}), 403)
    assert "NoSuchKey" in error_of(client.invoke(SYNC, {"input_reference": f"{s3.root}/missing"}), 404)
    error_of(client.invoke(SYNC, {"input_references": [put(s3, "half", bytes(600_000))] * 2}), 413)
    error_of(client.invoke("/v1/videos", {}, attributes=f"output={s3.root}/"), 400)
    error_of(client.invoke(SPEECH, {"stream": True}, attributes=f"output={s3.root}/"), 400)
    assert engine.seen == []


def test_denied_object_and_failed_upload_are_errors(start, engine, monkeypatch):
    store = FakeEngine()
    for key, status, code in [("denied", 403, "AccessDenied"), ("broken", 400, "InvalidRequest")]:
        store.reply(f"/bucket/{key}", Response(f"<Error><Code>{code}</Code></Error>", status))
    with run_app(store) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", url)
        client = start(OMNI_SM_S3_PREFIXES="s3://bucket")
        denied = error_of(client.invoke(SYNC, {"input_reference": "s3://bucket/denied"}), 403)
        assert "s3:GetObject" in denied
        assert "s3:PutObject" in error_of(client.invoke(SYNC, {}, attributes="output=s3://bucket/denied"), 403)
        assert "InvalidRequest" in error_of(client.invoke(SYNC, {}, attributes="output=s3://bucket/broken"), 502)
        engine.reply(SYNC, JSONResponse({"detail": "no GPU"}, 500))
        assert error_of(client.invoke(SYNC, {}, attributes="output=s3://bucket/any"), 500) == "no GPU"
    assert len(store.seen) == 3


def test_denial_has_the_words_of_aws_and_only_the_log_has_their_arns(start, monkeypatch, logged):
    words = (
        "User: {} is not authorized to perform: kms:GenerateDataKey on resource: {} because no identity-based policy "
        "allows the kms:GenerateDataKey action"
    )
    full = words.format(
        "arn:aws:sts::123456789012:assumed-role/r/SageMaker", "arn:aws:kms:eu-west-1:123456789012:key/k"
    )
    store = FakeEngine()
    store.reply("/bucket/a", Response(f"<Error><Code>AccessDenied</Code><Message>{full}</Message></Error>", 403))
    with run_app(store) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", url)
        reply = start(OMNI_SM_S3_PREFIXES="s3://bucket").invoke(SYNC, {}, attributes="output=s3://bucket/a")
    said = words.format("***", "***")
    assert error_of(reply, 403) == f"Could not write 's3://bucket/a' (AccessDenied). S3 says: {said}."
    assert full in logged.text
