"""Models that the engine knows by their directory's name, in SageMaker's directory `model`."""

import os

import pytest

from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.settings import Settings

pytestmark = [pytest.mark.tier("ci"), pytest.mark.newest]

INDEX = ["gpt.pth", "s2mel.pth"]
NEMO = '{"model": {"stt": {}, "speech_generation": {}}}'


@pytest.mark.parametrize(
    ("files", "pipeline"),
    [
        (["llm.pt", "flow.pt", "hift.pt", "speech_tokenizer_v3.onnx", "config.json"], "cosyvoice3"),
        ([*INDEX, "bpe.model"], "indextts2"),
        ([*INDEX, "multilingual_zh_ja_yue_char_del.tiktoken"], "indextts2_5"),
        (["flow/flow.pt", "speech_tokenizer/config.json", "config.json"], "glm_tts"),
        (["tokenizer_spm_32k_3.model", "voices.tgz", "config.json"], "personaplex"),
        (["config.json"], "nemotron_voicechat"),
    ],
)
def test_engine_resolves_the_model(tmp_path, files, pipeline):
    from vllm_omni.config.config_factory import StageConfigFactory

    (model := tmp_path / "model").mkdir()
    for name in files:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(NEMO if pipeline == "nemotron_voicechat" else "{}")
    settings = Settings.from_env({"OMNI_SM_MODEL_DIR": str(model)})
    command = engine_command(settings, port=1, version="0.28.0", scratch=str(tmp_path))
    for link, target in command.links.items():
        os.symlink(target, link)
    assert StageConfigFactory.get_pipeline_config(str(model), False) is None
    assert StageConfigFactory.get_pipeline_config(command.arguments[1], False).model_type == pipeline
    assert command.arguments[command.arguments.index("--served-model-name") + 1] == str(model)
