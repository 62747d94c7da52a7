"""Results that are collected later, components, and `invoke` on a video job."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from botocore.client import BaseClient
from starlette.responses import JSONResponse, Response
from typer.testing import CliRunner

from omni_sm_serve import aws
from omni_sm_serve.aws import features
from omni_sm_serve.aws.runtime import submissions
from omni_sm_serve.cli import app
from omni_sm_serve.errors import InvocationError, InvocationTimeoutError, UndeliveredError
from tests.support.control_plane import refusal
from tests.support.media import wav
from tests.support.sagemaker import BUCKET, local_sagemaker, skip_without
from tests.support.servers import wait_until
from tests.support.stateful_engine import JOBS, SPEECH, VideoEngine


@pytest.fixture(params=["without a store", "with a store"])
def videos(request, instance, tmp_path, monkeypatch):
    monkeypatch.setattr("omni_sm_serve.gateway.jobs.job_record.PROGRESS_SECONDS", 0.02)
    return instance(VideoEngine, str(tmp_path / "store") if request.param == "with a store" else "")


def test_another_process_collects_an_async_request(engine, endpoint, s3, tmp_path):
    engine.reply(SPEECH, Response(b"\x01\x02" * 50, media_type="application/octet-stream"))
    engine.gate.clear()
    body = {"input": "Hi", "response_format": "pcm"}
    handle = aws.Client(endpoint).submit(SPEECH, body, s3_input=f"s3://{BUCKET}/staged")
    assert (handle.status(), handle.location.startswith(f"s3://{BUCKET}/async/")) == ("in_progress", True)
    engine.gate.set()
    code = "import sys; from omni_sm_serve.aws import Client; Client('any').resume(sys.argv[1]).result().save('x')"
    subprocess.run([sys.executable, "-c", code, handle.token], cwd=tmp_path, check=True)
    assert (tmp_path / "x.pcm").read_bytes() == b"\x01\x02" * 50
    assert (handle.status(), len(engine.seen)) == ("completed", 1)
    assert s3.list_objects_v2(Bucket=BUCKET, Prefix="staged/")["KeyCount"] == 0


def test_async_request_that_failed_or_was_given_up(engine, endpoint):
    skip_without(features.INLINE_ASYNC)
    engine.reply(SPEECH, JSONResponse({"detail": "No such voice."}, 400))
    handle = aws.Client(endpoint).submit(SPEECH, {"input": "Hi"})
    wait_until(lambda: handle.status() == "failed")
    with pytest.raises(InvocationError, match="No such voice"):
        handle.result()
    lost = json.loads(handle.token) | {"failure": None, "submitted_at": time.time() - 8 * 3600}
    assert aws.Client(endpoint).resume(json.dumps(lost)).status() == "failed"


def test_tokens_of_format_1_open(endpoint):
    tokens = (Path(__file__).parents[1] / "releases/tokens/format-1.jsonl").read_text().splitlines()
    handles = [aws.Client(endpoint).resume(token) for token in tokens]
    assert [handle.location for handle in handles] == ["s3://b/results/1.out", f"{JOBS}/video_gen_1/content"]
    assert [handle.token for handle in handles] == tokens
    with pytest.raises(InvocationError, match="not the token"):
        aws.Client(endpoint).resume(handles[0].id)


def test_job_is_followed_to_its_video_or_its_failure(videos):
    videos.engine.holding = True
    handle = aws.Client(videos.url, timeout=0.3).submit(JOBS, {"prompt": "waves"})
    wait_until(lambda: handle.status() == "in_progress")
    with pytest.raises(InvocationTimeoutError, match=handle.location):
        handle.result()
    caller = aws.Client(videos.url)

    def let_it_end(message):
        videos.engine.holding = not message.endswith("40%") and videos.engine.holding

    assert caller.resume(handle.token).result(on_progress=let_it_end).media == (aws.Media("video/mp4", b"waves"),)
    broken = caller.submit(JOBS, {"prompt": "breaks"})
    with pytest.raises(InvocationError, match=r"failed: .*No memory"):
        broken.result()
    assert (broken.status(), videos.engine.begun) == ("failed", ["waves", "breaks"])
    with pytest.raises(InvocationError, match="async endpoint"):
        caller.submit(SPEECH, {"input": "Hi"})


def test_a_poll_that_fails_for_a_moment_loses_no_job(instance, monkeypatch):
    monkeypatch.setattr(submissions, "OUTAGE_SECONDS", 1)
    server = instance(VideoEngine, "")
    handle = aws.Client(server.url).submit(JOBS, {"prompt": "waves"})
    server.engine.reply(f"{JOBS}/{handle.id}", JSONResponse({"detail": "Later."}, 503))
    assert handle.result(on_progress=lambda _: server.engine.handlers.clear()).media[0].data == b"waves"


@pytest.mark.parametrize("mode", ["realtime", "async"])
def test_invoke_waits_for_a_video_and_saves_it(instance, s3, tmp_path, mode):
    if mode == "async":
        skip_without(features.INLINE_ASYNC)
    with local_sagemaker(instance(VideoEngine, "").url):
        command = ["invoke", "any", JOBS, "prompt=waves", "--mode", mode]
        assert CliRunner().invoke(app, [*command, "--out", str(tmp_path / "x.mp4")]).exit_code == 0
        assert (tmp_path / "x.mp4").read_bytes() == b"waves"
        assert json.loads(CliRunner().invoke(app, command).stdout)["status"] == "queued"
        assert "output=s3://" in str(CliRunner().invoke(app, [*command, "--out", "s3://b/x.mp4"]).exception)


def test_component_is_named_where_sagemaker_can_take_it(endpoint, client):
    done = CliRunner().invoke(app, ["invoke", endpoint, SPEECH, "input=Hi", "--component", "ink"])
    assert "Inference-Component cannot be used" in str(done.exception)  # the stand-in has none, but saw the header
    with pytest.raises(InvocationError, match="cannot name a component"):
        aws.Client(endpoint, component="ink").invoke_async(SPEECH, {"input": wav(0.1)})
    with pytest.raises(InvocationError, match="adapter=NAME"):
        aws.Client(client.url, component="ink")


@pytest.mark.parametrize(
    ("code", "sent", "status"), [("ThrottlingException", 400, 429), ("AccessDeniedException", 403, 403)]
)
def test_refusal_by_aws_is_told_from_the_containers(s3, monkeypatch, code, sent, status):
    def refuse(_client, operation, _parameters):
        raise refusal(operation, "No.", code, sent)

    monkeypatch.setattr(BaseClient, "_make_api_call", refuse)
    with pytest.raises(UndeliveredError) as caught:
        aws.Client("any").invoke(SPEECH, {"input": "Hi"})
    assert (caught.value.status, caught.value.aws_status) == (None, status)
