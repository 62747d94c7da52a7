"""Reading suite files."""

import codecs
from pathlib import Path

import pytest
import yaml

from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.errors import OmniError
from omni_sm_serve.settings import Settings
from omni_sm_serve.suite.engine_flags import parse_flags, variables
from omni_sm_serve.suite.entries import BenchEntry, SmokeEntry
from omni_sm_serve.suite.loader import load
from omni_sm_serve.suite.smoke_rules import parse_rule
from omni_sm_serve.suite.workloads import WORKLOADS

SUITES = Path(__file__).parents[2] / "suites"
SMOKE = {"name": "owl", "route": "/v1/audio/speech", "test_request": '{"input": "x"}', "validate": "binary_size_gt:9"}
BENCH = {"name": "owl", "benchmark_type": "tts", "benchmark_config": "{}"}

GROUPS = """
s3_prefix: s3://somewhere/models
smoke-test:
  small:
    - name: reader
      s3_model: reader-0.6b.tar.gz
      fleet: a-fleet
      extra_args: ""
      route: v1/audio/speech/
      test_request: '{"input": "Grüße, 海"}'
      validate: "binary_size_gt:10"
  idle:
  large:
    - name: film
      runner_label: a-label
      customer_type: anyone
      route: /v1/videos
      content_type: Multipart/Form-Data
      test_request: 'prompt=C++ at 100%, a=b&url=one&url=two'
      validate: "json_field:id"
"""


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "suite.yml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def refusal(path, kind, only=()):
    with pytest.raises(OmniError) as caught:
        load(path, kind, only)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value)


@pytest.mark.parametrize(
    "content",
    [GROUPS, GROUPS.replace("\n", "\r\n"), codecs.BOM_UTF8 + GROUPS.encode(), GROUPS.encode("utf-16")],
    ids=["plain", "crlf", "bom", "utf-16"],
)
def test_every_group_is_read_and_fleet_keys_are_ignored(write, content):
    reader, film = load(write(content), SmokeEntry)
    assert (reader.group, reader.entry.model, reader.entry.route) == ("small", "reader-0.6b", "/v1/audio/speech")
    assert reader.entry.request == {"input": "Grüße, 海"}
    assert (film.group, film.entry.model) == ("large", "film")
    assert film.entry.request == {"prompt": "C++ at 100%, a=b", "url": ["one", "two"]}


def test_only_selects_entries_and_refuses_an_unknown_name(write):
    assert [item.entry.name for item in load(write(GROUPS), SmokeEntry, ["film"])] == ["film"]
    assert "Did you mean reader?" in refusal(write(GROUPS), SmokeEntry, ["film", "reeder"])


def test_config_is_sorted_into_load_thresholds_and_request():
    config = '{"concurrency": "3", "max_tokens": 7, "model": "/m", "max_p95_ttft_ms": 20, "extra_body": {"top_k": 2}}'
    read = BenchEntry.model_validate(BENCH | {"benchmark_type": "chat", "benchmark_config": config}).benchmark_config
    assert (read.concurrency, read.num_prompts) == (3, 8)
    assert read.thresholds == {"max_p95_ttft_ms": 20}
    assert read.request == {"max_tokens": 7, "top_k": 2}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"route": None}, "route: Input should be a valid string"),
        ({"route": "/v1/a,output=x"}, "route: expected a path"),
        ({"validat": "x"}, "unknown key 'validat'. Did you mean validate?"),
        ({"validate": "binary_size_gt:big"}, "validate: expected binary_size_gt:BYTES"),
        ({"validate": "json_field:"}, "validate: expected"),
        ({"content_type": "text/xml"}, "content_type: unknown content type 'text/xml'"),
        ({"test_request": "input=x"}, "test_request: not JSON"),
        ({"test_request": "[1]"}, "test_request: expected a JSON object"),
        ({"test_request": '{"a": 1, "a": 2}'}, "test_request: 'a' is given twice"),
        ({"test_request": "a=this & that", "content_type": "multipart/form-data"}, "test_request: expected NAME=VALUE"),
        ({"test_request": {"video_s3": "s3://a/b"}}, "test_request: unknown file key 'video_s3'"),
        ({"test_request": {"image_s3": "s3://bucket"}}, "test_request: image_s3 must be s3://BUCKET/KEY"),
        ({"test_request": {"ref_audio_s3": "a.wav", "ref_audio": "x"}}, "test_request: give ref_audio_s3 or"),
        ({"extra_args": "-tp 2"}, "extra_args: expected a long flag"),
        ({"extra_args": "--cache-config.a_b 2"}, "extra_args: expected a long flag"),
        ({"extra_args": "--a 'b"}, "extra_args: No closing quotation"),
    ],
)
def test_malformed_smoke_entry_is_named_with_its_key(write, change, expected):
    path = write(yaml.safe_dump({"smoke-test": {"cpu": [SMOKE | change]}}))
    assert f"smoke-test entry 'owl' in cpu: {expected}" in refusal(path, SmokeEntry)


@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("speech", {}, "benchmark_type: unknown type 'speech'"),
        ("tts", {"max_p99_e2e_ms": 1}, "threshold 'max_p99_e2e_ms'. Did you mean max_p95_e2e_ms?"),
        ("tts", {"slowest": 1}, "threshold 'slowest'. Known: min_rps"),
        ("tts", {"min_images_per_s": 1}, "unknown tts setting or threshold 'min_images_per_s'"),
        ("tts", {"min_rps": "0,5"}, "min_rps must be a number"),
        ("tts", {"min_rps": True}, "min_rps must be a number"),
        ("tts", {"min_rps": -1}, "min_rps must be a number"),
        ("tts", {"max_p95_e2e_ms": float("inf")}, "max_p95_e2e_ms must be a number"),
        ("tts", {"num_prompts": 0}, "benchmark_config: num_prompts: Input should be greater"),
        ("tts", {"response_format": "pcm"}, "seconds cannot be counted"),
        ("tts", {"extra_body": {"min_rps": 9}}, "min_rps belongs beside extra_body"),
        ("tts-base", {}, "needs ref_audio_s3"),
    ],
)
def test_malformed_benchmark_entry_is_named_with_its_key(write, kind, config, expected):
    entry = BENCH | {"benchmark_type": kind, "benchmark_config": config}
    message = refusal(write(yaml.safe_dump({"benchmark": {"cpu": [entry]}})), BenchEntry)
    assert "benchmark entry 'owl' in cpu: " in message
    assert expected in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "expected a mapping with the key smoke-test"),
        ("benchmark: {}", "there is no entry under smoke-test"),
        ("smoke_test: {}", "Did you mean smoke-test?"),
        ("smoke-test: [{name: a}]", "must hold runner groups"),
        ("smoke-test: {cpu: {name: a}}", "the group 'cpu' must be a list"),
        ("smoke-test: {cpu: [{route: /a}]}", "entry 1 in cpu: name: missing"),
        ("smoke-test:\n\tcpu: []", "line 2, column 1"),
        (GROUPS.replace("  large:\n    - name", "  large:\n    - name: lost\n      name"), "name is given twice"),
        (GROUPS.replace("  idle:\n  large:\n", "").replace("film", "reader"), "an earlier entry of the group"),
        ("# Grüße".encode("cp1252"), "UTF-8"),
        (GROUPS.replace("name: reader", "name:\xa0reader"), "no-break spaces"),
    ],
)
def test_malformed_file_gets_a_message(write, content, expected):
    assert expected in refusal(write(content), SmokeEntry)


@pytest.mark.parametrize(
    "change",
    [{"test_request": '{"input": "\\ud800"}'}, {"test_request": {"ref_audio_s3": "a\0"}}, {"extra_args": "--a \0"}],
)
def test_text_that_cannot_be_passed_on_is_refused(write, change):
    message = refusal(write(yaml.safe_dump({"smoke-test": {"cpu": [SMOKE | change]}})), SmokeEntry)
    assert f"entry 'owl' in cpu: {next(iter(change))}: " in message


def test_missing_file_gets_a_message(tmp_path):
    assert "No such file" in refusal(tmp_path / "none.yml", SmokeEntry)


@pytest.mark.parametrize(
    ("rule", "body", "measured", "passed"),
    [
        ("binary_size_gt:3", b"abc", 3, False),
        ("binary_size_gt:3", b"abcd", 4, True),
        ("json_field:a[1].b", b'{"a": [{}, {"b": 0}]}', "present", True),
        ("json_field:a[1].b", b'{"a": [{"b": 1}]}', "missing", False),
        ("json_field:a[0]", b'{"a": "text"}', "missing", False),
        ("json_field:a", b'{"a": null}', "empty", False),
        ("json_field:a", b'{"a": ""}', "empty", False),
        ("json_field:a", b"\xff\xd8\xff", "not JSON", False),
    ],
)
def test_rule(rule, body, measured, passed):
    check = parse_rule(rule).check(body)
    assert (check.measured, check.passed) == (measured, passed)


def test_extra_args_reach_the_engine_as_written(tmp_path):
    flags = parse_flags(
        """--deploy-config $MODEL_DIR/d.yaml --enforce-eager --flow_shift -0.5 --seed=3
        --served-model-name a b --stage-overrides '{"0": {"a": "b c"}}'"""
    )
    settings = Settings.from_env(variables(flags, tmp_path))
    arguments = engine_command(settings, port=1, version="0.28.0", scratch="/s", environ={}).arguments
    assert arguments[1] == str(tmp_path)
    assert [word for word in arguments[7:-2] if word != "--disable-uvicorn-access-log"] == [
        *("--deploy-config", f"{tmp_path}/d.yaml", "--enforce-eager", "--flow-shift=-0.5", "--seed", "3"),
        *("--served-model-name", "a", "b", "--stage-overrides", '{"0": {"a": "b c"}}'),
    ]


@pytest.mark.parametrize("name", ["tiny.yml", "models.yml"])
def test_shipped_suite_has_every_type_and_smokes_each_model_that_it_measures(name):
    smoke, bench = ([item.entry for item in load(SUITES / name, kind)] for kind in (SmokeEntry, BenchEntry))
    assert {entry.benchmark_type for entry in bench} == set(WORKLOADS)
    assert {entry.model for entry in bench} == {entry.model for entry in smoke}
