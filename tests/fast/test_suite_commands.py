"""`smoke` and `bench`, through the gateway, against a fake engine that returns real media."""

import _thread
import functools
import io
import itertools
import json
import tempfile
from types import SimpleNamespace

import av
import pytest
import yaml
from starlette.responses import JSONResponse, Response
from typer.testing import CliRunner

from omni_sm_serve.cli import app, suites
from omni_sm_serve.errors import OmniError
from omni_sm_serve.suite import calls, targets
from tests.support.fake_engine import AUTOREGRESSIVE, opened
from tests.support.media import b64, data_url, png, wav
from tests.support.sagemaker import BUCKET, local_s3, local_sagemaker

SPEECH, IMAGES, CHAT, JOBS = "/v1/audio/speech", "/v1/images/generations", "/v1/chat/completions", "/v1/videos"
VOICE, PICTURE = wav(0.5), png(8, 8)
SAY = {"name": "say", "route": SPEECH, "test_request": '{"input": "Hi."}', "validate": "binary_size_gt:100"}
JOB = {"name": "job", "route": JOBS, "test_request": {"prompt": "waves"}, "validate": "json_field:id"}


@functools.cache
def mp4():
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=8, width=32, height=16)
        for frame in [*(av.VideoFrame(32, 16, "yuv420p") for _ in range(3)), None]:
            container.mux(stream.encode(frame))
    return buffer.getvalue()


def chat_stream(*more):
    documents = [{"choices": [{"delta": {"content": "Once upon"}}]}, *more]
    text = "".join(f"data: {json.dumps(document)}\n\n" for document in documents)
    return Response(text + "data: [DONE]\n\n", media_type="text/event-stream")


def job_is(engine, status, **more):
    engine.reply(f"{JOBS}/j1", JSONResponse({"id": "j1", "status": status, **more}))


def benchmark(kind, **config):
    return {"name": kind, "benchmark_type": kind, "benchmark_config": json.dumps({"num_prompts": 3, **config})}


@pytest.fixture
def url(engine, start):
    for route in (SPEECH, "/v1/audio/generate"):
        engine.reply(route, Response(VOICE, media_type="audio/wav"))
    for route in (f"{JOBS}/sync", f"{JOBS}/j1/content"):
        engine.reply(route, Response(mp4(), media_type="video/mp4"))
    engine.reply(IMAGES, JSONResponse({"data": [{"b64_json": b64(PICTURE)}] * 2}))
    engine.reply(CHAT, chat_stream({"choices": [], "usage": {"completion_tokens": 40}}))
    engine.reply(JOBS, JSONResponse({"id": "j1", "status": "queued"}))
    job_is(engine, "completed")
    engine.profile = AUTOREGRESSIVE  # so that no request waits in the gateway
    return start().url


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command on a suite of these entries, and checks that it leaves no temporary file."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def run(command, entries, *options):
        file = tmp_path / "suite.yml"
        file.write_text(yaml.safe_dump({"smoke-test" if command == "smoke" else "benchmark": {"cpu": entries}}))
        before = set(scratch.iterdir())
        result = CliRunner().invoke(app, [command, str(file), *map(str, options)], catch_exceptions=False)
        assert set(scratch.iterdir()) == before
        if "--json" in options:
            result.report = json.loads(result.stdout)
            result.entry = result.report["entries"][0]
            result.measured = {check["name"]: check["measured"] for check in result.entry.get("checks", [])}
        return result

    return run


@pytest.fixture(scope="module")
def s3():
    with local_s3() as client:
        client.put_object(Bucket=BUCKET, Key="voice", Body=VOICE)
        client.put_object(Bucket=BUCKET, Key="still", Body=PICTURE)
        yield f"s3://{BUCKET}"


def test_table_shows_measured_against_required_and_a_miss_does_not_stop_the_run(run, url):
    result = run("smoke", [SAY | {"name": "big", "validate": "binary_size_gt:999999"}, SAY], "--url", url)
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert f"big failed bytes {len(VOICE)} > 999999 MISS" in rows
    assert f"say passed bytes {len(VOICE)} > 100 ok" in rows
    assert "audio 0.50 s at 24000 Hz decodes ok" in rows
    assert (rows[-1], result.exit_code) == ("1 passed, 1 failed, 0 skipped", 1)
    assert f"[2/2] say: Calling {SPEECH}" in result.stderr


def test_large_reply_that_does_not_decode_fails(run, url, engine):
    engine.reply(f"{JOBS}/sync", Response(mp4()[:-200], media_type="video/mp4"))
    result = run("smoke", [JOB | {"route": f"{JOBS}/sync", "validate": "binary_size_gt:100"}], "--url", url, "--json")
    assert (result.exit_code, result.entry["checks"][0]["passed"]) == (1, True)
    assert "does not decode" in result.entry["messages"][0]


def test_video_job_is_followed_decoded_and_deleted(run, url, engine):
    result = run("smoke", [JOB], "--url", url, "--json")
    assert (result.exit_code, result.measured) == (0, {"id": "present", "video": "32x16, 3 frames"})
    assert (engine.last.method, engine.last.path) == ("DELETE", f"{JOBS}/j1")


@pytest.mark.parametrize(("status", "expected"), [("failed", "failed: no memory"), ("queued", "still queued")])
def test_video_job_that_gives_no_video_fails_and_is_deleted(run, url, engine, monkeypatch, status, expected):
    clock = itertools.count(step=100)
    monkeypatch.setattr(calls, "time", SimpleNamespace(perf_counter=lambda: next(clock), sleep=lambda _: None))
    job_is(engine, status, error="no memory")
    result = run("smoke", [JOB], "--url", url, "--json")
    assert (result.exit_code, engine.last.method) == (1, "DELETE")
    assert expected in result.entry["messages"][0]


def test_endpoint_gets_s3_fixtures_under_the_engines_names(run, url, engine, s3):
    clone = SAY | {"test_request": json.dumps({"input": "Hi.", "ref_audio_s3": f"{s3}/voice"})}
    form = {"content_type": "multipart/form-data", "test_request": f"prompt=a + b&image_s3={s3}/still"}
    with local_sagemaker(url):
        assert run("smoke", [clone, JOB | form], "--endpoint", "any").exit_code == 0
        streamed = run("bench", [benchmark("chat", min_output_tps=0, max_p95_ttft_ms=1e9)], "--endpoint", "any")
    speech, video = engine.seen[:2]
    assert speech.fields == {"input": "Hi.", "ref_audio": data_url(VOICE, "audio/wav")}
    assert video.fields.keys() == {"prompt", "input_reference"}
    assert (video.fields["prompt"], video.fields["input_reference"].data) == ("a + b", PICTURE)
    assert streamed.exit_code == 0


def test_fixture_that_cannot_be_had_sends_nothing(run, url, engine, s3):
    sources = [f"{s3}/absent", "suite.yml", "absent.wav"]
    entries = [SAY | {"name": source, "test_request": {"ref_audio_s3": source}} for source in sources]
    in_s3, not_media, on_disk = run("smoke", entries, "--url", url, "--json").report["entries"]
    assert [entry["status"] for entry in (in_s3, not_media, on_disk)] == ["failed", "failed", "skipped"]
    assert f"ref_audio_s3: cannot read {s3}/absent" in in_s3["messages"][0]
    assert not engine.seen


def test_broken_aws_configuration_fails_only_the_entry_that_needs_it(run, url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "127.0.0.1:1")
    clone = SAY | {"name": "clone", "test_request": {"ref_audio_s3": "s3://b/k"}}
    report = run("smoke", [clone, SAY], "--url", url, "--json").report
    assert [entry["status"] for entry in report["entries"]] == ["failed", "passed"]


def test_skip_is_no_pass(run, url):
    absent = SAY | {"name": "clone", "test_request": {"ref_audio_s3": "absent.wav"}}
    result = run("smoke", [SAY, absent], "--url", url, "--json")
    assert (result.exit_code, result.report["passed"], result.report["skipped"]) == (3, 1, 1)


@pytest.mark.parametrize(
    ("kind", "config", "route", "metric", "per_request"),
    [
        ("tts", {"voice": "ana"}, SPEECH, "audio_rtf_mult", 0.5),
        ("tts-base", {"ref_audio": data_url(VOICE, "audio/wav")}, SPEECH, "audio_rtf_mult", 0.5),
        ("audio-generate", {"audio_length": 9}, "/v1/audio/generate", "audio_rtf_mult", 0.5),
        ("image", {"size": "8x8"}, IMAGES, "images_per_s", 2),
        ("video", {"size": "32x16"}, JOBS, "videos_per_s", 1),
        ("chat", {"max_tokens": 9}, CHAT, "output_tps", 40),
    ],
)
def test_each_type_measures_what_came_back(run, url, engine, kind, config, route, metric, per_request):
    result = run("bench", [benchmark(kind, **config, **{f"min_{metric}": 1e-6})], "--url", url, "--json")
    assert result.exit_code == 0
    assert result.measured[metric] == pytest.approx(per_request * result.measured["rps"])
    sent = [seen.fields for seen in engine.seen if seen.path == route]
    assert len({json.dumps(fields) for fields in sent}) == 4  # with the warm-up, and no prompt twice
    assert all(config.items() <= fields.items() and "num_prompts" not in fields for fields in sent)


def test_concurrency_is_how_many_requests_are_open(run, url, engine):
    open_now = []

    async def handler(request, seen):
        open_now.append(seen)
        if len(engine.seen) > 1:  # past the warm-up, none is answered until three are open
            await opened(SimpleNamespace(is_set=lambda: len(engine.seen) > 3))
        peaks.append(len(open_now))
        open_now.pop()
        return Response(VOICE, media_type="audio/wav")

    peaks, engine.handlers[SPEECH] = [], handler
    assert run("bench", [benchmark("tts", concurrency=3, num_prompts=7)], "--url", url, "--timeout", 20).exit_code == 0
    assert (max(peaks), len(peaks)) == (3, 8)


def test_missed_thresholds_fail_and_so_does_one_that_cannot_be_measured(run, url, engine):
    engine.reply(CHAT, chat_stream())
    limits = {"min_rps": 1e9, "max_p95_e2e_ms": 0, "max_p95_ttft_ms": 1e9, "min_output_tps": 0}
    result = run("bench", [benchmark("chat", **limits)], "--url", url, "--json")
    missed = {check["name"] for check in result.entry["checks"] if not check["passed"]}
    assert (result.exit_code, missed) == (1, {"rps", "p95_e2e_ms", "output_tps"})
    assert result.measured["output_tps"] is None


def test_failed_requests_fail_a_run_that_meets_its_thresholds(run, url, engine):
    good, broken = Response(VOICE, media_type="audio/wav"), Response(b"noise", media_type="audio/wav")
    replies = [good, JSONResponse({"detail": "no memory"}, 500), broken, good]

    async def handler(request, seen):
        return replies.pop(0)

    engine.handlers[SPEECH] = handler
    result = run("bench", [benchmark("tts", min_rps=0)], "--url", url, "--json")
    assert (result.exit_code, result.measured["failed_requests"]) == (1, 2)
    assert "500: no memory" in result.entry["messages"][0]


def test_api_key_comes_from_the_environment(run, url, start, monkeypatch):
    guarded = start(SM_VLLM_API_KEY="k").url
    assert "401" in run("smoke", [SAY], "--url", guarded).stdout
    monkeypatch.setenv("SM_VLLM_API_KEY", "k")
    assert run("smoke", [SAY], "--url", guarded).exit_code == 0


@pytest.fixture
def servers(url, monkeypatch):
    """What --models starts and stops, in order, with the running gateway in place of each `serve`."""
    events = []

    class Launched(targets.LaunchedServer):
        def __init__(self, settings, log):
            self.url, self.process = url, SimpleNamespace(poll=lambda: None)
            events.append({name: value for name, value in settings.items() if name.startswith("SM_VLLM")})

        def stop(self):
            events.append("stop")

    monkeypatch.setattr(targets, "LaunchedServer", Launched)
    return events


def test_models_are_served_one_at_a_time_with_their_flags(run, servers, model_dir):
    (model_dir.parent / "packed.tar.gz").touch()
    first = SAY | {"s3_model": "model.tar.gz"}
    others = [{"name": "same"}, {"name": "packed", "s3_model": "packed.tar.gz"}, {"name": "b", "extra_args": "--a 1"}]
    result = run("smoke", [first, *(first | other for other in others)], "--models", model_dir.parent)
    model = {"SM_VLLM_MODEL": str(model_dir)}
    assert servers == [model, "stop", model | {"SM_VLLM_A": "1"}, "stop"]
    assert "Unpack packed.tar.gz" in result.stdout
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (3, "3 passed, 0 failed, 1 skipped")


def test_ctrl_c_stops_the_server_and_reports_what_had_ended(run, servers, engine, model_dir):
    async def interrupt(request, seen):
        _thread.interrupt_main()
        return JSONResponse({})

    engine.handlers[IMAGES] = interrupt
    entries = [entry | {"s3_model": "model"} for entry in (benchmark("tts"), benchmark("image"), benchmark("chat"))]
    result = run("bench", entries, "--models", model_dir.parent, "--json")
    assert [entry["status"] for entry in result.report["entries"]] == ["passed", "skipped", "skipped"]
    assert (result.exit_code, servers[-1]) == (3, "stop")


def test_server_that_does_not_start_fails_its_entry_with_the_cause(run, model_dir):
    entry = SAY | {"name": "model", "extra_args": "--max-loras many"}
    result = run("smoke", [entry], "--models", model_dir.parent, "--json")
    assert result.exit_code == 1
    assert "did not start. SM_VLLM_MAX_LORAS='many' cannot be used" in result.entry["messages"][0]


def test_list_needs_no_target(run):
    result = run("smoke", [SAY, JOB], "--list", "--only", "job", "--json")
    assert result.report["entries"] == [
        {"name": "job", "group": "cpu", "model": "job", "route": JOBS, "requires": "json_field:id"}
    ]
    assert "min_rps=0.5" in run("bench", [benchmark("tts", min_rps=0.5)], "--list").stdout


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "exactly one"),
        (["--url", "http://127.0.0.1:1", "--endpoint", "any"], "exactly one"),
        (["--url", "localhost"], "must be a URL"),
        (["--endpoint", "http://127.0.0.1:1"], "must be an endpoint"),
        (["--url", "http://127.0.0.1:1", "--timeout", "0"], "must be a number"),
    ],
)
def test_wrong_command_line(run, options, expected):
    result = run("smoke", [SAY], *options)
    assert result.exit_code == 2
    assert expected in result.stderr


def test_missing_extra_says_what_to_install(run, monkeypatch):
    monkeypatch.setattr(suites, "find_spec", lambda name: name != "yaml")
    with pytest.raises(OmniError, match='pip install "pyyaml'):
        run("smoke", [SAY], "--list")
