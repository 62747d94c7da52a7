"""Which of the engine's lines are relayed, and how they get our id."""

import pytest

from omni_sm_serve.engine import log_filter
from omni_sm_serve.engine.causes import Causes
from omni_sm_serve.engine.log_filter import LogFilter
from tests.support.servers import wait_until
from tests.support.speech import CHAPTER, SPEAKER, SPEECH, say, speak
from tests.support.stateful_engine import JOBS, VideoEngine

API, AT = "(APIServer pid=7) ", "12-26 08:01:43"


@pytest.mark.parametrize(
    ("line", "while_loading", "when_ready"),
    [
        (f"{API}INFO {AT} [stats.py:811] | e2e_total_ms | 115.2 |", False, False),
        (f"{API}INFO {AT} [stats.py:811]", False, False),
        (f"{API}INFO {AT} [api_server.py:9] [id=a] Generating 1 image", True, False),
        ("100%|██████████| 2/2 [00:00<00:00, 40.1it/s]", True, False),
        (API.rstrip(), True, False),
        (f"{API}WARNING {AT} [stats.py:368] No metrics at 5%|x| 1/2 [", True, True),
        (f"{API}ERROR {AT} [core.py:1]", True, True),
        (f"{API}Traceback (most recent call last):", True, True),
        ('{"time":"2026","level":"INFO","message":"A render was stopped at 5%|x| 1/2 ["}', True, True),
    ],
)
def test_what_is_shown(line, while_loading, when_ready):
    default, chosen = LogFilter({}), LogFilter({"VLLM_LOGGING_LEVEL": "INFO"})
    assert default.hides(line) != while_loading
    default.note_ready()
    chosen.note_ready()
    assert (default.hides(line), chosen.hides(line)) == (not when_ready, False)


def test_repeated_warning_is_shown_only_for_another_request_inside_a_new_message_or_after_a_while(monkeypatch):
    (lines := LogFilter({})).note_ready()

    def shown(second, *texts):
        return [text for text in texts if not lines.hides(f"{API}WARNING 12-26 08:01:0{second} [wan.py:1] {text}")]

    assert shown(1, "No ratio.", "Traceback") == ["No ratio.", "Traceback"]
    assert shown(2, "No ratio.", "Traceback") == []
    assert shown(3, "[id=a] No ratio.", "Traceback") == ["[id=a] No ratio.", "Traceback"]
    monkeypatch.setattr(log_filter, "REPEAT_SECONDS", 0)
    assert shown(4, "No ratio.") == ["No ratio."]


def test_exception_behind_an_id_is_still_a_cause():
    (causes := Causes()).note(f"{API}ERROR {AT} [core.py:1] [id=job-17] ValueError: no")
    assert causes.of_exit() == "From its log: ValueError: no"


def test_engine_gets_a_plain_id_with_each_piece_of_a_request_or_a_socket(start, engine):
    engine.profile, engine.handlers[SPEECH] = SPEAKER, speak
    client = start()
    client.invoke(SPEECH, {"input": CHAPTER}, headers={"X-Request-Id": "../a %s", "X-Omni-SM-Id": "other"})
    assert len(engine.seen) > 1
    assert {seen.headers["x-omni-sm-id"] for seen in engine.seen} == {"---a--s"}
    for path in (f"{SPEECH}/stream", "/v1/realtime"):
        with client.socket(path, additional_headers={"X-Request-Id": path}) as websocket:
            say(websocket, {}, "Hello.") if "speech" in path else wait_until(lambda: engine.last.method == "WS")
        assert engine.last.headers["x-omni-sm-id"] == path.replace("/", "-")


def test_stored_job_goes_by_its_own_id(instance, tmp_path):
    client = instance(VideoEngine, str(tmp_path / "store"))
    job = client.invoke(JOBS, {"prompt": "a fox"}).json()["id"]
    assert client.engine.seen[0].headers["x-omni-sm-id"] == job
