"""The one progress reporter, in a log and on a terminal."""

import io
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

from omni_sm_serve import progress


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    fake = SimpleNamespace(now=100.0, monotonic=lambda: fake.now)
    monkeypatch.setattr(progress, "time", fake)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    return fake


def line(message, seconds):
    return f"{message} at {seconds:.0f}"


def test_log_gets_each_step_once_and_a_reminder(clock, capsys):
    with progress.reporting(Console(), line) as report:
        for done, seconds in enumerate([0, 14, 1, 14], 1):
            clock.now += seconds
            report("Requests", f"{done} of 4")
        report("Decoding")
    assert capsys.readouterr() == ("Requests: 1 of 4 at 0\nRequests: 3 of 4 at 15\nDecoding at 29\n", "")


def test_colon_in_a_step_means_nothing(clock, capsys):
    with progress.on_stderr() as report:
        for key in "aab":
            report(f"Waiting for s3://bucket/{key}")
            clock.now += 20
    assert capsys.readouterr() == ("", "[   0 s] Waiting for s3://bucket/a\n[  40 s] Waiting for s3://bucket/b\n")


def test_terminal_has_the_latest_message_beside_the_spinner(capsys):
    with progress.reporting(Console(force_terminal=True), line) as report:
        report("Requests", "[1] of 4")
        assert "at 0\n" not in capsys.readouterr().out
    assert "Requests: [1] of 4 at 0" in capsys.readouterr().out


def test_terminal_can_keep_each_step_and_leaves_standard_output_alone(clock, capsys):
    with progress.reporting(Console(stderr=True, force_terminal=True), line, keep_steps=True) as report:
        for step in ("Creating", "Waiting", "Waiting"):
            report(step)
            clock.now += 100
        print("the result")
    out, err = capsys.readouterr()
    assert (out, err.count("Creating"), err.count("Waiting")) == ("the result\n", 1, 1)


def test_closed_pipe_does_not_stop_the_work(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Closed())
    with progress.on_stderr() as report:
        report("Removing what was created")
