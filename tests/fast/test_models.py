"""A model family has one home, and a model without one still serves."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from omni_sm_serve import models
from omni_sm_serve.adapters.engine_names import check_names
from omni_sm_serve.models.family import Traits

PACKAGE = Path(models.__file__).parents[1]
# The tiny models are built by name, and doctor/stack.py has to run without the package.
MAY_NAME_MODELS = ("models/", "plugins/models/", "tiny/", "plugins/cpu/tiny_sizes.py", "doctor/stack.py")

NEW_FAMILY = """
from omni_sm_serve.models.family import Family, Traits, has_files

FAMILY = Family(
    "acme",
    pipelines={"Acme*": Traits(usual_frames=33)},
    original_layer_names=({"old.#.mix": "blocks.#.mixer", "stem": "proj_in"},),
    folder_names={"acme_tts": has_files("acme.bin")},
    clearer_errors={"E42.*": "Choose a voice."},
)
"""
USES_IT = """
import sys
from omni_sm_serve import models
models.__path__.append(sys.argv[1])

from omni_sm_serve.adapters.deltas import Delta
from omni_sm_serve.adapters.names import Names
from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.protocol.error_shape import read_engine_error
from omni_sm_serve.settings import Settings

print(models.of_pipeline("AcmeVideoPipeline")[1].usual_frames)
names = Names({"transformer.proj_in.weight": (2, 2)})
print(names.portions(Delta("stem", "weight", (2, 2), "key"), "transformer")[0].parameter)
print(engine_command(Settings.from_env({"SM_VLLM_MODEL": sys.argv[1]}), port=1, version="", scratch="/s").arguments[1])
print(read_engine_error(400, b'{"detail": "E42 in talker"}'))
"""


def test_one_new_file_adds_a_family(tmp_path):
    (tmp_path / "acme.py").write_text(NEW_FAMILY)
    (tmp_path / "acme.bin").touch()
    printed = subprocess.check_output([sys.executable, "-c", USES_IT, tmp_path], text=True)
    assert printed.splitlines() == ["33", "transformer.proj_in.weight", "/s/acme_tts", "Choose a voice."]


def test_unknown_models_get_the_defaults():
    assert models.of_pipeline("AcmePipeline")[1] == Traits()
    assert models.of_model_type("acme").read_config(None) == {}


@pytest.mark.parametrize(
    ("pipeline", "family", "trait", "value"),
    [
        ("FluxKontextPipeline", "flux", "image_input", None),
        ("Flux2Pipeline", "flux2", "max_masked_pixels", None),
        ("Flux2KleinPipeline", "flux2", "max_masked_pixels", 2**20),
        ("WanVACEPipeline", "wan", "usual_frames", 81),
        ("WanS2VPipeline", "wan", "usual_frames", None),
    ],
)
def test_the_first_matching_pattern_counts(pipeline, family, trait, value):
    found, traits = models.of_pipeline(pipeline)
    assert (found.name, getattr(traits, trait)) == (family, value)


@pytest.mark.parametrize(
    ("pipeline", "name", "adapter", "expected"),
    [
        ("ErnieImagePipeline", "baidu/ERNIE-Image-Turbo", None, {"num_inference_steps": 8, "guidance_scale": 1}),
        ("ErnieImagePipeline", "baidu/ERNIE-Image", None, {}),
        ("ZImagePipeline", "/data/Z_Image_Turbo", None, {"num_inference_steps": 9, "guidance_scale": 0}),
        ("Flux2KleinPipeline", "black-forest-labs/FLUX.2-klein-base-4B", None, {}),
        (
            "QwenImagePipeline",
            "",
            "/m/Qwen-Image-Lightning-8steps-V1.1.safetensors",
            {"num_inference_steps": 8, "true_cfg_scale": 1},
        ),
        ("WanPipeline", "", "/m/wan2.2_t2v_lightx2v_4step_high", {"num_inference_steps": 4, "guidance_scale": 1}),
        (
            "WanImageToVideoPipeline",
            "",
            "/m/Wan2.2-I2V-A14B-4steps-lora-rank64-Seko-V1/high_noise_model.safetensors",
            {"num_inference_steps": 4, "guidance_scale": 1},
        ),
        ("QwenImagePipeline", "", "/4steps/ink-2500steps.safetensors", {}),
    ],
)
def test_distilled_settings_follow_from_a_name(pipeline, name, adapter, expected):
    assert models.distilled_settings(pipeline, [name], [adapter] if adapter else []) == expected


def test_each_family_is_named_for_its_module_and_so_is_its_plugin():
    def modules(folder):
        return {module.name for module in pkgutil.iter_modules([str(PACKAGE / folder)])} - {"family", "inputs"}

    assert modules("plugins/models") < {family.name for family in models.families()} == modules("models")


def test_no_other_module_holds_the_name_of_a_model():
    types = {name for family in models.families() for name in (*family.model_types, *family.folder_names)}
    found = [
        (str(file), node.value)
        for file in PACKAGE.rglob("*.py")
        if not file.relative_to(PACKAGE).as_posix().startswith(MAY_NAME_MODELS)
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if node.value in types or re.fullmatch(r"\w+Pipeline", node.value)
    ]
    assert found == []


def test_the_engines_own_loader_is_not_given_a_bagel_adapter_that_it_would_leave_out():
    with pytest.raises(ValueError, match=r"change language_model\.model to transformer"):
        check_names(["language_model.model.layers.0.self_attn.q_proj_moe_gen"])
    check_names(["transformer.layers.0.self_attn.q_proj_moe_gen", "language_model.model.layers.0.self_attn.q_proj"])
