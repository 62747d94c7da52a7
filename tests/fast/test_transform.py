"""Batch Transform."""

import asyncio
import base64
import json
import re
from dataclasses import replace
from pathlib import Path

import boto3
import httpx
import pytest
from botocore.validate import validate_parameters
from starlette.responses import JSONResponse, Response, StreamingResponse

from omni_sm_serve.gateway.handlers import transform
from omni_sm_serve.settings import Settings
from tests.support.fake_engine import AUTOREGRESSIVE, DIFFUSION
from tests.support.sagemaker import BUCKET
from tests.support.servers import error_of, wait_until

IMAGES, SPEECH = "/v1/images/generations", "/v1/audio/speech"


def send(client, body, kind="application/jsonlines", **headers):
    body = body if isinstance(body, bytes) else "".join(json.dumps(record) + "\n" for record in body)
    reply = client.post("/invocations", content=body, headers={"content-type": kind, **headers})
    assert (reply.status_code, reply.headers["content-type"]) == (200, "application/jsonlines"), reply.text
    assert int(reply.headers["content-length"]) == len(reply.content)
    return [json.loads(line) for line in reply.content.splitlines()]


@pytest.fixture
def echoing(engine):
    async def echo(request, seen):
        await asyncio.sleep(seen.fields.get("seed", 0) / 100)
        return Response(json.dumps(seen.fields, indent=2), media_type="application/json")

    engine.handlers[IMAGES] = engine.handlers["/v1/chat/completions"] = echo


@pytest.mark.parametrize(
    ("profile", "variables", "at_once", "payload"),
    [
        (DIFFUSION, {}, 2, 50),
        (replace(DIFFUSION, batch_size=16), {}, 16, 6),
        (AUTOREGRESSIVE, {}, 16, 6),
        (DIFFUSION, {"OMNI_SM_MAX_BODY_MB": "10"}, 2, 10),
        (AUTOREGRESSIVE, {"SAGEMAKER_MAX_PAYLOAD_IN_MB": "30"}, 3, 30),
        (DIFFUSION, {"SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": "40"}, 40, 2),
    ],
)
def test_execution_parameters_fill_the_engine_within_sagemakers_bound(
    start, engine, profile, variables, at_once, payload
):
    engine.profile = profile
    assert start(**variables).get("/execution-parameters").json() == {
        "MaxConcurrentTransforms": at_once,
        "BatchStrategy": "SINGLE_RECORD",
        "MaxPayloadInMB": payload,
    }


def test_each_record_gives_one_line_in_order_with_its_id(client, echoing):
    ids = ["a\n語", 7, None, {"row": 1}, "e"]
    lines = send(client, [{"id": name, "prompt": "a fox", "seed": 5 - index} for index, name in enumerate(ids)])
    assert lines == [
        {"id": name, "status": 200, "body": {"prompt": "a fox", "seed": 5 - index}} for index, name in enumerate(ids)
    ]


@pytest.mark.parametrize(
    ("encoding", "ending", "kind"),
    [
        ("utf-8", "\n", "application/x-ndjson"),
        ("utf-8-sig", "\r\n", "Application/JSONL; charset=utf-8"),
        ("utf-16", "\r\n \r\n", "application/jsonlines"),
        ("cp1252", "\r", "application/x-jsonlines; charset=cp1252"),
    ],
)
def test_files_as_people_save_them(client, echoing, encoding, ending, kind):
    body = ending.join(['{"prompt": "café"}', ' {"prompt": "thé"}']).encode(encoding)
    assert [line["body"]["prompt"] for line in send(client, body, kind)] == ["café", "thé"]


def test_line_that_is_not_in_the_declared_charset_spoils_no_other(client, echoing):
    lines = send(client, b'{"prompt": "caf\xe9"}\n{"prompt": "tea"}', "application/jsonlines; charset=ascii")
    assert [line["status"] for line in lines] == [400, 200]


def test_many_records_cannot_share_one_output_key(start, engine, bucket):
    engine.reply(SPEECH, Response(b"RIFF", media_type="audio/wav"))
    client = start(OMNI_SM_S3_PREFIXES="s3://media/out", OMNI_SM_DEFAULT_ROUTE=SPEECH)
    shared = {"x-amzn-sagemaker-custom-attributes": "output=s3://media/out/a.wav"}
    refused, own = send(client, [{}, {"output": "s3://media/out/b.wav"}], **shared)
    assert ("overwrite" in refused["error"]["message"], own["status"]) == (True, 200)
    assert send(client, [{}], **shared)[0]["status"] == 200


def test_failed_record_gives_an_error_line_and_spoils_no_other(client, engine, echoing):
    async def broken():
        yield b"RIFF"
        raise OSError

    engine.reply(SPEECH, JSONResponse({"detail": "No such voice."}, 400))
    engine.reply("/v1/audio/generate", StreamingResponse(broken()))
    cases = [
        (b'{"id": 1, "prompt": ', 400, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', 400, "UTF-8"),
        (b'["a fox"]', 400, "JSON object"),
        (b'{"route": 5}', 400, "must be a string"),
        (b'{"route": "/v1/image"}', 404, "Unknown route"),
        (b'{"route": "/adapters"}', 403, "SageMaker itself"),
        (b'{"route": "/sleep"}', 403, "closed to callers"),
        (b'{"prompt": "a", "num_inference_steps": 1001}', 400, "OMNI_SM_MAX_STEPS"),
        (b'{"prompt": "a", "extra_params": {"model_path": "/etc"}}', 403, "local path"),
        (b'{"prompt": "a", "output": "s3://b/a.png"}', 403, "OMNI_SM_S3_PREFIXES"),
        (b'{"route": "/v1/audio/speech"}', 400, "No such voice"),
        (b'{"route": "/v1/audio/generate"}', 502, "before its reply was complete"),
    ]
    *failed, last = send(client, b"\n".join([*(line for line, _, _ in cases), b'{"prompt": "a fox"}']))
    for line, (_, status, said) in zip(failed, cases, strict=True):
        assert (line["status"], said in line["error"]["message"]) == (status, True), line
    assert last["status"] == 200


def test_record_with_a_missing_value_as_python_writes_it_keeps_its_id(client, echoing):
    nan = float("nan")
    lines = send(client, [{"seed": nan, "id": "row 7"}, {"id": nan}, {"id": "\ud800"}, [nan], {"seed": nan}])
    assert [(line["id"], line["status"]) for line in lines] == [("row 7", 400), *[(None, 400)] * 4]
    for line in (lines[0], *send(client, [{"seed": float(value)} for value in ("inf", "-inf")])):
        assert "no NaN or Infinity" in line["error"]["message"]


def test_route_comes_from_the_record_the_setting_or_the_model(start, engine, echoing):
    records = [{"prompt": "a", "messages": None}, {"messages": []}, {"route": "v1/videos", "prompt": "a"}]
    for client in (
        start(OMNI_SM_MAX_CONCURRENCY="1"),
        start(OMNI_SM_MAX_CONCURRENCY="1", OMNI_SM_DEFAULT_ROUTE=SPEECH),
    ):
        for record in records:
            send(client, [record])
    sync = "/v1/videos/sync"
    assert [seen.path for seen in engine.seen] == [IMAGES, "/v1/chat/completions", sync, SPEECH, SPEECH, sync]


def test_media_comes_whole_as_base64_or_goes_to_its_output(start, engine, bucket, logged):
    sound = bytes(range(256)) * 30_000
    engine.reply(SPEECH, Response(sound, media_type="audio/wav"))
    client = start(OMNI_SM_S3_PREFIXES="s3://media/out", OMNI_SM_DEFAULT_ROUTE=SPEECH, SAGEMAKER_BATCH="true")
    inline, stored = send(client, [{"stream": True, "id": "row 1"}, {"output": "s3://media/out/a, b.wav"}])
    assert (inline["body"]["content_type"], base64.b64decode(inline["body"]["b64_json"])) == ("audio/wav", sound)
    assert inline["ignored"] == ["stream"]
    assert stored["body"]["outputs"][0]["location"] == "s3://media/out/a, b.wav"
    assert bucket.get_object(Bucket=BUCKET, Key="out/a, b.wav")["Body"].read() == sound
    assert "row 1" in [getattr(record, "fields", {}).get("id") for record in logged.records]
    assert "InvokeEndpoint" not in logged.text


def test_records_wait_out_a_full_queue_and_each_has_its_own_deadline(start, echoing, monkeypatch):
    monkeypatch.setattr(transform, "RETRY_SECONDS", 0.01)
    client = start(OMNI_SM_MAX_QUEUE="0", OMNI_SM_MAX_CONCURRENCY="1", OMNI_SM_REQUEST_TIMEOUT="0.5")
    lines = send(client, [{"prompt": "a", "seed": seed} for seed in (5, 100, 5, 5)])
    assert [line["status"] for line in lines] == [200, 504, 200, 200]


def test_records_stop_when_their_caller_leaves(client, engine):
    engine.gate.clear()
    with pytest.raises(httpx.ReadTimeout):
        client.post(
            "/invocations", content='{"prompt": "a"}\n' * 50, headers={"content-type": "application/jsonl"}, timeout=0.3
        )
    wait_until(lambda: client.metric("omni_sm_queue_depth") == client.metric("omni_sm_admitted_requests") == 0)
    assert len(engine.seen) <= 2


def test_one_json_document_is_answered_as_before(start, echoing):
    client = start(SAGEMAKER_BATCH="true", OMNI_SM_DEFAULT_ROUTE=IMAGES, SM_VLLM_API_KEY="k")
    key, lines = {"authorization": "Bearer k"}, {"content-type": "application/jsonlines"}
    assert client.invoke(None, {"prompt": "a"}, headers=key).json() == {"prompt": "a"}
    assert client.invoke(IMAGES, {"prompt": "a"}, headers=key | lines).json() == {"prompt": "a"}
    assert send(client, [{"prompt": "a"}], **key)[0]["status"] == 200
    error_of(client.invoke(None, {"prompt": "a"}, headers=lines), 401)


def test_the_manuals_job_fits_sagemakers_api(monkeypatch):
    pytest.importorskip("botocore", minversion="1.43.29", reason="older ones may lack TransformAmiVersion")
    model, calls = boto3.client("sagemaker").meta.service_model, {}

    def check(_, operation, parameters):
        validate_parameters(parameters, shape := model.operation_model(operation).input_shape)
        assert not list(unlisted(shape, parameters))
        calls[operation] = parameters

    def unlisted(shape, value):
        if shape.type_name == "structure":
            for name, inner in value.items():
                yield from unlisted(shape.members[name], inner)
        elif shape.type_name == "string" and value not in (shape.enum or [value]):
            yield value

    monkeypatch.setattr("botocore.client.BaseClient._make_api_call", check)
    exec(re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/batches.md").read_text(), re.S)[1])
    assert calls["CreateTransformJob"]["TransformInput"]["ContentType"] == "application/jsonlines"
    assert Settings.from_env(calls["CreateModel"]["PrimaryContainer"]["Environment"]).s3_prefixes
