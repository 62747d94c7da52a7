"""examples/deploy-configs, read by the engine's own parser. No model is loaded and no connector is opened."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from omni_sm_serve.settings import CPU_ENVIRONMENT

pytestmark = pytest.mark.tier("ci")

FOLDER = Path(__file__).parents[2] / "examples" / "deploy-configs"
CONNECTORS = {
    "qwen2.5-omni-shared-memory.yaml": "SharedMemoryConnector",
    "qwen2.5-omni-mooncake.yaml": "MooncakeStoreConnector",
    "qwen2.5-omni-mori.yaml": "MoriTransferEngineConnector",
}
# In a process of its own, because importing the engine patches other libraries.
PARSE = """
import dataclasses, json, pathlib, sys

from vllm_omni.config.stage_config import load_deploy_config, merge_pipeline_deploy
from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory
from vllm_omni.engine.arg_utils import OmniEngineArgs
from vllm_omni.engine.stage_init_utils import get_stage_connector_spec, load_omni_transfer_config_for_model
from vllm_omni.model_executor.models.qwen2_5_omni.pipeline import QWEN2_5_OMNI_PIPELINE

known = {field.name for field in dataclasses.fields(OmniEngineArgs)}
parsed = {}
for file in pathlib.Path(sys.argv[1]).glob("*.yaml"):
    deploy = load_deploy_config(file)
    stages = merge_pipeline_deploy(QWEN2_5_OMNI_PIPELINE, deploy)
    transfer = load_omni_transfer_config_for_model("unused", str(file))
    parsed[file.name] = {
        "stages": [[stage.model_stage, stage.yaml_runtime["devices"]] for stage in stages],
        "unknown_keys": [key for stage in deploy.stages for key in stage.engine_extras if key not in known],
        "edges": {"->".join(edge): spec.name for edge, spec in transfer.connectors.items()},
        "specs": [get_stage_connector_spec(transfer, stage.stage_id, deploy.async_chunk) for stage in stages],
        "registered": OmniConnectorFactory.list_registered_connectors(),
    }
pathlib.Path(sys.argv[2]).write_text(json.dumps(parsed))
"""


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    result = tmp_path_factory.mktemp("deploy") / "parsed.json"
    environment = os.environ | CPU_ENVIRONMENT | {"OMNI_SM_CPU": "true", "MOONCAKE_MASTER": "127.0.0.1:6001"}
    subprocess.run([sys.executable, "-c", PARSE, FOLDER, result], env=environment, check=True)
    return json.loads(result.read_text())


def test_every_example_is_covered(parsed):
    assert parsed.keys() == CONNECTORS.keys()


@pytest.mark.parametrize(("name", "connector"), CONNECTORS.items())
def test_the_engine_finds_three_stages_joined_by_the_connector(parsed, name, connector):
    example = parsed[name]
    assert example["stages"] == [["thinker", "0"], ["talker", "1"], ["code2wav", "2"]]
    assert example["unknown_keys"] == []
    assert example["edges"] == {"0->1": connector, "1->2": connector}
    assert [spec["name"] for spec in example["specs"]] == [connector] * 3
    assert connector in example["registered"]


def test_the_mooncake_master_comes_from_the_environment(parsed):
    assert {spec["extra"]["master"] for spec in parsed["qwen2.5-omni-mooncake.yaml"]["specs"]} == {"127.0.0.1:6001"}


def test_the_middle_mori_stage_can_only_receive(parsed):
    """docs/multi-stage.md states this limit of the engine. When this fails, the statement is out of date."""
    roles = [spec["extra"]["role"] for spec in parsed["qwen2.5-omni-mori.yaml"]["specs"]]
    assert roles == ["sender", "receiver", "receiver"]
