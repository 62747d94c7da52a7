"""Reading an adapter without torch: its files, its strengths and its names."""

import json
from pathlib import Path

import pytest

from omni_sm_serve.adapters.deltas import read_deltas
from omni_sm_serve.adapters.files import resolved, weights_files
from omni_sm_serve.adapters.names import Names
from omni_sm_serve.adapters.strength import file_strengths
from tests.support.adapters import write_adapter, write_kohya


@pytest.mark.parametrize(
    ("name", "expert"),
    [
        *(
            (name, "low")
            for name in (
                "low_noise_model",
                "Wan2.2-LowNoise-Ink",
                "HIGH_detail_low",
                "WAN22_LOW_FP16",
                "ink_low_1000",
                "ink_LOW",
                "ink_LOW_fp16",
                "ink-low-v2",
                "ink_lownoise_e9",
            )
        ),
        *((name, "high") for name in ("high_noise_model", "A14B_HIGH", "low_poly_HIGH_fp16")),
        *((name, None) for name in ("low_poly", "yellow", "flow", "highres", "slow_noise", "LOW_POLY")),
    ],
)
def test_expert_of_one_file(tmp_path, name, expert):
    assert weights_files(write_kohya(tmp_path / f"{name}.safetensors"))[0].expert == expert


@pytest.mark.parametrize(
    "pattern", ["{}_noise_model", "flow_{}_e20", "low_poly_{}", "LOW_poly_{}", "high-fashion-{}noise"]
)
def test_pair(tmp_path, pattern):
    written = {word: write_kohya(tmp_path / f"{pattern.format(word)}.safetensors") for word in ("high", "low")}
    (tmp_path / "._high.safetensors").touch()  # as macOS leaves them
    assert {file.expert: file.path for file in weights_files(tmp_path)} == written


def test_several_files_that_are_no_pair_are_named(tmp_path):
    for name in ("epoch1", "epoch2"):
        write_kohya(tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match=r"epoch1\.safetensors, epoch2\.safetensors"):
        weights_files(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "c").write_text(json.dumps({"r": 4, "lora_alpha": 2}, indent=1).replace("\n", "\r\n"), encoding)
    assert file_strengths(tmp_path / "c", {})("a") == 0.5


def test_metadata_gives_each_component_its_own_strength():
    config = {"unet.r": 4, "unet.lora_alpha": 8, "unet.alpha_pattern": {"^a.b": 2}, "te.r": 4, "te.lora_alpha": 1}
    strength_of = file_strengths(None, {"lora_adapter_metadata": json.dumps(config)})
    assert [strength_of(name) for name in ("unet.a.b", "unet.c", "te.a.b", "other.a")] == [0.5, 2, 0.25, None]


CLIP, T5 = "text_encoder.encoder.layers.0.self_attn.q_proj", "text_encoder_2.encoder.block.0.layer.0.SelfAttention.q"
TO_Q, TO_OUT = (f"transformer.transformer_blocks.3.attn.{name}" for name in ("to_q", "to_out.0"))


@pytest.mark.parametrize(
    ("key", "layer"),
    [
        ("text_encoders.clip_l.transformer.text_model.encoder.layers.0.self_attn.q_proj.lora_{}.weight", CLIP),
        ("text_encoder.text_model.encoder.layers.0.self_attn.q_proj.lora_linear_layer.{}.weight", CLIP),
        ("lora_te_text_model_encoder_layers_0_self_attn_q_proj.lora_{}.weight", CLIP),
        ("lora_te3_encoder_block_0_layer_0_SelfAttention_q.lora_{}.weight", T5),
        ("lora_te2_encoder_block_0_layer_0_SelfAttention_q.lora_{}.weight", T5),
        ("base_model.model._orig_mod.transformer_blocks.3.attn.to_q.lora.{}.weight", TO_Q),
        ("model.diffusion_model.double_blocks.3.img_attn.proj.lora_{}.weight", TO_OUT),
        ("double_blocks.3.processor.proj_lora1.{}.weight", TO_OUT),
    ],
)
def test_rarer_names(key, layer):
    names = Names({f"{name}.weight": [8, 8] for name in (CLIP, T5, TO_Q, TO_OUT)})
    (delta,) = read_deltas({key.format("down"): [2, 8], key.format("up"): [8, 2]}, lambda _: None)
    assert [portion.parameter for portion in names.portions(delta, "transformer")] == [f"{layer}.weight"]


@pytest.mark.parametrize(
    ("shapes", "fault"),
    [
        ({}, "no tensors"),
        ({"a.alpha": []}, "a.alpha needs a lora_A and a lora_B"),
        ({"a.lora_A.weight": [2, 8], "a.lora_B.weight": [8, 3]}, "same rank"),
        ({"a.lora_A.weight": [2, 8], "a.lora_B.weight": [8, 2], "a.alpha": [2]}, "one number"),
        ({"a.lora_A.one.weight": [2, 8], "a.lora_A.two.weight": [2, 8]}, "two adapters"),
        ({"a.weight": [8, 8]}, "'a.weight' is not part of a LoRA"),
        ({"a.hada_w1_a": [8, 2]}, "LyCORIS"),
    ],
)
def test_tensors_that_make_no_lora(shapes, fault):
    with pytest.raises(ValueError, match=fault):
        read_deltas(shapes, lambda _: None)


def test_tensors_that_name_both_experts_overrule_the_files_name():
    names = Names({f"{expert}.a.weight": [8, 8] for expert in ("transformer", "transformer_2")})
    deltas = read_deltas({"transformer.a.diff": [8, 8], "transformer_2.a.diff": [8, 8]}, lambda _: None)
    assert names.denoiser_for("low", deltas[:1]) == "transformer_2"
    placed = [
        portion.parameter for delta in deltas for portion in names.portions(delta, names.denoiser_for("low", deltas))
    ]
    assert placed == ["transformer.a.weight", "transformer_2.a.weight"]


@pytest.mark.parametrize(("folder", "expert"), [("ink_low_noise", "low"), ("angle-low", None), ("LOW_key", None)])
def test_folder_names_an_expert_only_in_full_and_also_through_a_link(tmp_path, folder, expert):
    (tmp_path / folder).symlink_to(write_adapter(tmp_path / "store"))
    assert weights_files(Path(resolved(str(tmp_path / folder))))[0].expert == expert
    assert weights_files(tmp_path / "store", label=folder)[0].expert == expert


def test_layer_under_the_models_own_name_keeps_its_order():
    """HiDream has the name that other models lost when diffusers swapped the halves."""
    (delta,) = read_deltas({"final_layer.adaLN_modulation.1.diff": [16, 8]}, lambda _: None)
    for layer, swapped in [("final_layer.adaLN_modulation.1", False), ("norm_out.linear", True)]:
        (portion,) = Names({f"transformer.{layer}.weight": [16, 8]}).portions(delta, "transformer")
        assert portion.halves_swapped is swapped


def test_link_has_the_strength_and_the_expert_of_its_target(tmp_path):
    folder, low = write_adapter(tmp_path / "store/ink"), write_kohya(tmp_path / "store/x_low_noise.safetensors")
    (tmp_path / "a.safetensors").symlink_to(folder / "adapter_model.safetensors")
    (tmp_path / "b.safetensors").symlink_to(low)
    (peft,), (kohya,) = (weights_files(tmp_path / name) for name in ("a.safetensors", "b.safetensors"))
    assert (peft.config, peft.expert) == (folder / "adapter_config.json", None)
    assert (kohya.config, kohya.expert) == (None, "low")
