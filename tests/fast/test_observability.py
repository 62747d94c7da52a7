import json
import logging

from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import JSONResponse

from omni_sm_serve import logs
from omni_sm_serve.engine.command import Command
from omni_sm_serve.engine.process import EngineProcess
from tests.support.media import data_url, png
from tests.support.servers import wait_until

SYNC = "/v1/videos/sync"


def test_one_line_a_request_with_nothing_private(start, engine, logged):
    client = start(SM_VLLM_ENABLE_LORA="true", SM_VLLM_API_KEY="PRIVATE")
    client.headers["Authorization"] = "Bearer PRIVATE"
    body = {"prompt": "PRIVATE", "input_reference": data_url(png()), "lora": "ink", "num_frame": 9}
    sent = client.invoke(SYNC, body, headers={"X-Amzn-SageMaker-Inference-Id": "job-1"})
    client.get("/ping")
    engine.reply(SYNC, JSONResponse({"detail": "cannot draw PRIVATE"}, 400))
    client.invoke(SYNC, body)
    client.invoke(SYNC, body | {"input_reference": "/PRIVATE.png"})
    client.invoke(SYNC, content="PRIVATE words", headers={"Content-Type": "application/x-www-form-urlencoded"})

    def lines():
        return [record.fields for record in logged.records if record.message == "request"]

    wait_until(lambda: len(lines()) == 4)
    first = lines()[0]
    assert {name: value for name, value in first.items() if not name.endswith("_ms")} == {
        "id": "job-1",
        "method": "POST",
        "route": SYNC,
        "tenant": None,
        "adapter": "ink",
        "usage": {},
        "status": 200,
        "bytes_in": len(sent.request.content),
        "bytes_out": len(sent.content),
        "ignored_fields": ["num_frame"],
    }
    assert first["total_ms"] >= max(first["queue_ms"], first["engine_ms"])
    assert [line["status"] for line in lines()] == [200, 400, 403, 400]
    assert "PRIVATE" not in json.dumps(lines()) + logged.text


def test_request_line_reaches_standard_output_as_in_production(client, capfd, monkeypatch):
    """With only our own handler, a request's line bypasses `logging`."""
    monkeypatch.setattr(logs.log, "handlers", [])
    monkeypatch.setattr(logs.log, "propagate", True)
    logs.configure_logging()
    client.invoke(SYNC, {}, headers={"X-Amzn-SageMaker-Inference-Id": "job-2"})
    line = json.loads(wait_until(lambda: capfd.readouterr().out))
    assert (line["level"], line["message"], line["id"], line["status"]) == ("INFO", "request", "job-2", 200)


def test_secret_that_the_engine_prints_is_masked(tmp_path, capfd):
    module = tmp_path / "vllm/entrypoints/cli/main.py"
    module.parent.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    module.write_text("import os; print('ValueError: bad key', os.environ['VLLM_API_KEY'])")
    (scratch := tmp_path / "scratch").mkdir()
    environment = {"PYTHONPATH": str(tmp_path), "VLLM_API_KEY": "hunter2"}
    engine = EngineProcess(Command([], environment, ("hunter2",)), str(scratch))
    try:
        assert wait_until(engine.causes.of_exit) == "From its log: ValueError: bad key ***"
    finally:
        engine.stop(5)
    logs.output.flush()
    assert capfd.readouterr().out == "ValueError: bad key ***\n"


def test_a_callers_text_stays_inside_its_line(capfd):
    record = logging.makeLogRecord({"msg": "a\nb\x1b[31m \ud800", "levelname": "INFO", "fields": {"id": '"}\r\n{'}})
    logs._JsonLines().handle(record)
    logs.output.flush()
    (line,) = capfd.readouterr().out.splitlines()
    assert (json.loads(line)["id"], "\x1b" in line) == ('"}\r\n{', False)


def test_metrics_are_one_exposition_with_bounded_labels(client):
    for index in range(3):
        client.get(f"/v1/videos/job-{index}")
        client.get(f"/unknown-{index}")
    families = list(text_string_to_metric_families(client.get("/metrics").text))
    names = [family.name for family in families]
    assert len(names) == len(set(names))
    assert "vllm_omni:num_requests_running" in names
    requests = next(family for family in families if family.name == "omni_sm_requests")
    assert {(*sample.labels.values(), sample.value) for sample in requests.samples} == {
        ("/v1/videos/{video_id}", "200", 3),
        ("unknown", "404", 3),
    }
    assert client.metric("omni_sm_request_duration_seconds_bucket", route="unknown", le="+Inf") == 3


def test_refusal_is_logged_with_the_route_and_the_adapter_that_were_reached(start, logged):
    body = {"messages": [], "lora": "ink", "frame_interpolation_model_path": "/etc"}
    assert start(SM_VLLM_ENABLE_LORA="true").invoke(None, body).status_code == 403
    (line,) = wait_until(lambda: [record.fields for record in logged.records if record.message == "request"])
    assert (line["route"], line["adapter"]) == ("/v1/chat/completions", "ink")
