import json
import re
from pathlib import Path

import pytest

from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.errors import SettingsError, StartupError
from omni_sm_serve.plugins import cpu
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.routes import ROUTES, SOCKETS
from omni_sm_serve.serve import supervisor
from omni_sm_serve.settings import Settings

DOCS = Path(__file__).parents[2] / "docs"


def command(version="0.28.0", **variables):
    variables = {"SM_VLLM_MODEL": "org/model", "OMNI_SM_MODEL_DIR": "/nonexistent", **variables}
    return engine_command(
        Settings.from_env(variables), port=1234, version=version, scratch="/scratch", environ=variables
    )


def added(version="0.28.0", **variables):
    """The arguments between those that are always there."""
    return command(version, **variables).arguments[8:-2]


def test_model_comes_from_the_first_place_that_has_one(tmp_path):
    variables = {"OMNI_SM_MODEL_DIR": str(tmp_path), "SM_VLLM_MODEL": ""}
    with pytest.raises(SettingsError, match="No model"):
        command(**variables)
    (tmp_path / "adapters").mkdir()
    assert command(**variables, HF_MODEL_ID="hub/id").arguments[1] == "hub/id"
    (tmp_path / "config.json").touch()
    assert command(**variables, HF_MODEL_ID="hub/id").arguments[1] == str(tmp_path)
    assert command(OMNI_SM_MODEL_DIR=str(tmp_path)).arguments[:3] == ["serve", "org/model", "--omni"]


def test_address_is_ours_and_never_the_childs():
    variables = {"SM_VLLM_PORT": "9000", "SM_VLLM_HOST": "::"}
    assert (Settings.from_env({}).port, Settings.from_env(variables).port) == (8080, 9000)
    assert Settings.from_env(variables | {"SAGEMAKER_BIND_TO_PORT": "9001"}).port == 9001
    assert command(**variables).arguments[3:7] == ["--host", "127.0.0.1", "--port", "1234"]
    assert added(**variables) == []


@pytest.mark.parametrize(
    ("name", "value", "arguments"),
    [
        ("TENSOR_PARALLEL_SIZE", "2", ["--tensor-parallel-size", "2"]),
        ("ENFORCE_EAGER", "True", ["--enforce-eager"]),
        ("ENFORCE_EAGER", "false", []),
        ("NO_ASYNC_CHUNK", "true", ["--no-async-chunk"]),
        ("DTYPE", " ", []),
        ("FLOW_SHIFT", "-0.5", ["--flow-shift=-0.5"]),
        ("SERVED_MODEL_NAME", '["a", "b c"]', ["--served-model-name", "a", "b c"]),
        ("ALLOWED_ORIGINS", '["*"]', ["--allowed-origins", '["*"]']),
        ("STAGE_OVERRIDES", '{"0": {"a": [1]}}', ["--stage-overrides", '{"0": {"a": [1]}}']),
        ("ALLOWED_MEDIA_DOMAINS", "a.example, b.example", ["--allowed-media-domains", "a.example", "b.example"]),
        ("MIDDLEWARE", '["a.B", "omni_sagemaker_serve.Old", "c.D"]', ["--middleware", "a.B", "--middleware", "c.D"]),
        ("CHAT_TEMPLATE", "[INST] {{ x }} [/INST]", ["--chat-template", "[INST] {{ x }} [/INST]"]),
        ("LORA_PATH", '["/a", "/b"]', ["--lora-path", "/a", "/b"]),
    ],
)
def test_engine_flags(name, value, arguments):
    assert added(**{f"SM_VLLM_{name}": value}) == arguments


def test_empty_flag_says_how_to_switch_it_on(logged):
    assert added(SM_VLLM_ENFORCE_EAGER="", OMNI_SM_WARMUP="") == []
    assert [record.message.rpartition(" ")[2] for record in logged.records] == ["SM_VLLM_ENFORCE_EAGER=true."]


def test_false_says_how_to_switch_a_default_off(logged):
    command(SM_VLLM_ASYNC_CHUNK="false")
    assert "SM_VLLM_NO_ASYNC_CHUNK=true" in logged.text


@pytest.mark.parametrize(
    "modules",
    [
        "a=/x b=/y",
        "a=/x,b=/y",
        '["a=/x", "b=/y"]',
        '{"name": "a", "path": "/x"} {"name": "b", "path": "/y"}',
        '{"name": "a", "path": "/x"},{"name": "b", "path": "/y"}',
        '[{"name": "a", "path": "/x", "base_model_name": "m"}, {"name": "b", "path": "/y"}]',
    ],
)
def test_lora_modules_in_each_spelling(modules):
    arguments = added(SM_VLLM_ENABLE_LORA="true", SM_VLLM_LORA_MODULES=modules)
    assert arguments == ["--enable-lora", "--max-cpu-loras", "6"]
    assert Settings.from_env({"SM_VLLM_LORA_MODULES": modules}).lora_modules == {"a": "/x", "b": "/y"}


def test_later_engines_get_only_the_lora_flags_that_they_take(tmp_path):
    lora = {"SM_VLLM_ENABLE_LORA": "true", "SM_VLLM_LORA_MODULES": "a=/x"}
    assert added("0.30.0", **lora) == []
    (tmp_path / "model_index.json").touch()
    assert added("0.30.0", **lora, SM_VLLM_MODEL=str(tmp_path)) == ["--max-cpu-loras", "5"]
    assert added("0.30.0", **lora, SM_VLLM_MODEL=str(tmp_path), SM_VLLM_MAX_CPU_LORAS="2") == ["--max-cpu-loras", "2"]


def test_lora_settings_of_aws_earlier_images_are_taken_on_every_engine():
    lora = {"SM_VLLM_ENABLE_LORA": "true", "SM_VLLM_MAX_LORA_RANK": "64", "SM_VLLM_MAX_LORAS": "2"}
    assert added("0.32.0", **lora) == []
    assert added("0.28.0", **lora)[:5] == ["--max-loras", "2", "--max-lora-rank", "64", "--enable-lora"]


def test_our_plugin_is_added_to_a_users_list():
    assert command(VLLM_PLUGINS="mine").environment["VLLM_PLUGINS"] == "mine,omni_sm_serve"
    assert "VLLM_PLUGINS" not in command().environment


def test_secrets_go_by_environment():
    result = command(SM_VLLM_API_KEY="key1", SM_VLLM_HF_TOKEN="token1")
    assert (result.environment["VLLM_API_KEY"], result.environment["HF_TOKEN"]) == result.secrets == ("key1", "token1")
    assert not re.search(
        "key1|token1", json.dumps(result.arguments) + repr(Settings.from_env({"SM_VLLM_API_KEY": "key1"}))
    )
    with pytest.raises(SettingsError) as refusal:
        command(SM_VLLM_API_KEY='["key1"')
    assert "key1" not in str(refusal.value)


def test_engine_defaults_yield_to_the_users_variables():
    ttl = "VLLM_OMNI_SERVER_STORAGE__FILE_TTL"
    assert (command().environment["VLLM_NO_USAGE_STATS"], command().environment[ttl]) == ("1", "3600")
    assert command(VLLM_NO_USAGE_STATS="0").environment["VLLM_NO_USAGE_STATS"] == "0"
    assert ttl not in command(VLLM_OMNI_SERVER_STORAGE__PATH="/mine").environment
    assert "TORCH_COMPILE_DISABLE" not in command().environment


def test_cpu_plugin_is_inert_without_its_setting(monkeypatch):
    for value in ("", "false", "0"):
        monkeypatch.setenv("OMNI_SM_CPU", value)
        assert (cpu.vllm_platform(), cpu.omni_platform()) == (None, None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OMNI_SM_MAX_QUEUE", "many"),
        ("OMNI_SM_MAX_CONCURRENCY", "0"),
        ("OMNI_SM_REQUEST_TIMEOUT", "nan"),
        ("OMNI_SM_CPU", "maybe"),
        ("OMNI_SM_UPSTREAM", "localhost:8091"),
        ("OMNI_SM_UPSTREAM", "http://localhost:port"),
        ("OMNI_SM_S3_PREFIXES", "bucket/x"),
        ("OMNI_SM_WARMUP", '[{"route": "/v1/x"}]'),
        ("OMNI_SM_WARMUP", "/nonexistent.json"),
        ("SAGEMAKER_BIND_TO_PORT", "70000"),
        ("SM_VLLM_LORA_MODULES", "/x"),
        ("SM_VLLM_LORA_MODULES", "a=/x a=/y"),
        ("SM_VLLM_SERVED_MODEL_NAME", "[a, b]"),
    ],
)
def test_unusable_value_is_named(name, value):
    with pytest.raises(SettingsError, match=name):
        command(**{name: value})


def test_unknown_setting_gets_the_nearest_match(logged):
    Settings.from_env({"OMNI_SM_MAX_QUEU": "1", "OMNI_SM_ENABLE_LORA": "true"})
    assert "Did you mean OMNI_SM_MAX_QUEUE?" in logged.text
    assert "Did you mean SM_VLLM_ENABLE_LORA?" in logged.text


def test_docs_list_each_setting_with_its_default():
    rows = dict(re.findall(r"^\| `(OMNI_SM_\w+)` \| (.*?) ?\|", (DOCS / "settings.md").read_text(), re.MULTILINE))
    fields = {field.alias: field.default for field in Settings.model_fields.values() if field.alias}
    assert rows.keys() == {name for name in fields if name.startswith("OMNI_SM_")}
    for name, shown in rows.items():
        if fields[name] not in (None, (), {}):
            assert shown.strip("`") == str(fields[name]).lower()


def test_docs_list_each_route_and_limit():
    text = (DOCS / "routes.md").read_text() + (DOCS / "streaming.md").read_text()
    assert [route.path for route in (*ROUTES, *SOCKETS) if f"`{route.path}`" not in text] == []
    rows = dict(re.findall(r"^\| (.+?) \| (.+?) \| .+ \|$", (DOCS / "limits.md").read_text(), re.MULTILINE))
    pause, pace = f"{limits.UPLOAD_PAUSE_SECONDS:g} s", f"{limits.UPLOAD_BYTES_PER_SECOND // limits.KIB} KiB/s"
    stated = {
        "JSON nesting": f"{limits.JSON_DEPTH} levels",
        "JSON elements": f"{limits.JSON_ELEMENTS:,}",
        "JSON besides base64 strings of 64 KiB or more": f"{limits.JSON_TEXT_BYTES // limits.MIB} MiB",
        "A prompt, a text to speak in one piece, or `instructions`": f"{limits.PROMPT_CHARS:,} characters",
        "A language model's messages or prompt, and its `tools`": f"{limits.CONVERSATION_CHARS:,} characters",
        "All texts of a batch of speech": f"{limits.BATCH_CHARS:,} characters",
        "`ref_text`": f"{limits.TRANSCRIPT_CHARS:,} characters",
        "Pixels of an input image": f"{limits.IMAGE_PIXELS:,}",
        "A voice sample": "{} to {} s".format(*limits.VOICE_SECONDS),
        "Fetching one URL": f"{limits.FETCH_SECONDS:g} s",
        "Adapters in a stack": str(limits.STACKED_ADAPTERS),
        "Form parts": f"{limits.FORM_PARTS:,}",
        "A form's text part": f"{limits.FORM_TEXT_BYTES // limits.MIB} MiB",
        "A socket message": f"{limits.SOCKET_MESSAGE_BYTES // limits.MIB} MiB",
        "Upload pace": f"No pause of {pause}, and not {pause} behind {pace}",
        "All bodies in the gateway at once": f"{limits.QUEUE_BODIES} times `OMNI_SM_MAX_BODY_MB`",
        "A body that is taken even then": f"{limits.SMALL_BODY_BYTES // limits.KIB} KiB",
        "One object to or from S3": (
            f"{limits.S3_SECONDS:g} s for each {limits.S3_BYTES_IN_THAT_TIME // limits.MIB} MiB of "
            f"`OMNI_SM_MAX_BODY_MB`, including the wait for one of {limits.S3_TRANSFERS} threads"
        ),
        "A call to [the store](store.md)": f"{limits.STORE_SECONDS:g} s, and for media as long as to S3",
        "Custom attributes": f"{limits.ATTRIBUTE_CHARS:,} characters",
    }
    assert {what: rows[what] for what in stated} == stated


def test_unwritable_temporary_directory_is_named_as_the_cause(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "file"))
    with pytest.raises(StartupError, match=r"Not a directory.*TMPDIR"):
        supervisor.serve(Settings.from_env({}))
