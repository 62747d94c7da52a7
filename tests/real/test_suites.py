"""suites/tiny.yml and AWS's requests against the real engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from omni_sm_serve.suite.entries import BenchEntry, SmokeEntry
from omni_sm_serve.suite.loader import load
from tests.support.tiers import on

SUITE = Path(__file__).parents[2] / "suites/tiny.yml"
SMOKE, BENCH = ([item.entry for item in load(SUITE, kind)] for kind in (SmokeEntry, BenchEntry))
AWS_SUITE = Path(__file__).with_name("aws_requests.yml")
AWS = [item.entry for item in load(AWS_SUITE, SmokeEntry)]
DECODED = {
    "image": "96x64 PNG",
    "video": "96x64, 9 frames",
    "image-to-video": "96x64, 9 frames",
    "speech": "s at 24000 Hz",
    "audio": "1.00 s at 44100 Hz",
    "tts": "s at 24000 Hz",
    "tts-base": "s at 24000 Hz",
    "cosyvoice3": "s at 24000 Hz",
    **dict.fromkeys(("ernie", "qwen-image", "qwen-image-edit", "z-image", "bagel"), "96x64 PNG"),
    **dict.fromkeys(("video-pair", "vace"), "96x64, 9 frames"),
}
DECODED_FOR_AWS = {
    **dict.fromkeys(("tts", "tts-base", "cosyvoice3", "omni"), "s at 24000 Hz"),
    **dict.fromkeys(("image", "klein", "ernie", "bagel"), "512x512 PNG"),
    **dict.fromkeys(("video", "vace", "image-to-video"), "480x320, 17 frames"),
    "audio": "5.00 s at 44100 Hz",
}


def models_of(entries):
    """Omni's entries run in test_chat.py."""
    return [on(name) for name in dict.fromkeys(entry.model for entry in entries if entry.model != "omni")]


def run(command, *options, suite=SUITE, **variables):
    arguments = [sys.executable, "-m", "omni_sm_serve", command, suite, "--json", *options]
    done = subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.stdout, done.stderr
    return done, json.loads(done.stdout)["entries"]


def passed_entries(command, entries, model, served, suite=SUITE):
    names = [entry.name for entry in entries if entry.model == model]
    done, results = run(command, "--url", served(model).url, *(f"--only={name}" for name in names), suite=suite)
    assert done.returncode == 0, done.stderr
    assert [(result["name"], result["status"]) for result in results] == [(name, "passed") for name in names]
    return results


@pytest.mark.parametrize("model", models_of(SMOKE))
def test_smoke(served, model):
    for result in passed_entries("smoke", SMOKE, model, served):
        assert result["checks"][-1]["measured"].endswith(DECODED[model])


@pytest.mark.tier("full")
@pytest.mark.parametrize("model", [on(name) for name in dict.fromkeys(entry.model for entry in AWS)])
def test_aws_request(served, model):
    for result in passed_entries("smoke", AWS, model, served, AWS_SUITE):
        assert result["checks"][-1]["measured"].endswith(DECODED_FOR_AWS[model])


def test_every_trained_model_has_an_aws_request():
    trained = {item.entry.model for item in load(SUITE.with_name("models.yml"), SmokeEntry)}
    assert trained <= {entry.name for entry in AWS}


@pytest.mark.parametrize("model", models_of(BENCH))
def test_bench(served, model):
    """The thresholds of this suite are there to be read and compared. No machine is slow enough to miss them."""
    for result in passed_entries("bench", BENCH, model, served):
        measured = {check["name"]: check["measured"] for check in result["checks"]}
        assert measured["failed_requests"] == 0
        assert measured["rps"] > 0
        if model == "audio":  # each request asks for one second
            assert measured["audio_rtf_mult"] == pytest.approx(measured["rps"])


@pytest.mark.tier("full")
def test_models_starts_serve_with_extra_args_and_leaves_nothing(models, tmp_path_factory):
    """The speech model starts only with its --deploy-config. The other models are absent here, and skipped."""
    folder, scratch, voices = (tmp_path_factory.mktemp(name) for name in ("some", "tmp", "voices"))
    (folder / "speech").symlink_to(models / "speech")
    variables = {"OMNI_SM_CPU": "true", "TMPDIR": str(scratch), "SPEAKER_SAMPLES_DIR": str(voices)}
    done, results = run("smoke", "--models", folder, **variables)
    assert done.returncode == 3, done.stderr
    assert [result["name"] for result in results if result["status"] == "passed"] == ["speech", "speech-cloned"]
    assert done.stderr.count("Starting serve") == 1
    assert not list(scratch.glob("omni-sm-*"))
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(p.info["cmdline"] or [])]
