"""Reading an adapter without torch: its files, its strengths and its names."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from omni_sm_serve.adapters.deltas import read_deltas
from omni_sm_serve.adapters.files import resolved, weights_files
from omni_sm_serve.adapters.inspection import inspect_adapter
from omni_sm_serve.adapters.layers import ModelLayers
from omni_sm_serve.adapters.names import Names
from omni_sm_serve.adapters.strength import Strengths
from omni_sm_serve.errors import BadRequestError
from tests.support.adapters import write_adapter, write_kohya, write_safetensors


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
                "wan22_low_drift",
                "Wan2.2-I2V-A14B-low-drift",
                "drift_low_wan2.2",
                "drift_low_rank64_final",
                "drift-low-e20-merged",
                "drift_LN",
                "DriftLoNoise",
                "low_poly_wan22_low_final",
            )
        ),
        *(
            (name, "high")
            for name in ("high_noise_model", "A14B_HIGH", "low_poly_HIGH_fp16", "t2v_high_ink", "ink-HN-v2")
        ),
        *((name, None) for name in ("low_poly", "yellow", "flow", "highres", "slow_noise", "LOW_POLY")),
        *((name, None) for name in ("wan22_low_poly", "WAN22_LOW_POLY", "i2v_high_heels", "swan_low_flight")),
        *((name, None) for name in ("wan22_high_ponytail_LOW_final", "wan22_high_dive_LN", "wan22_low_sun_high_x")),
        *((name, None) for name in ("wan22_high_dive_L", "wan22_low_sun-H-e8")),
        ("ink_low_fp16_h264", "low"),
        ("wan22_high_dive_low_noise", "low"),
        *((name, None) for name in ("ink_low_sun", "wan22_high_and_low", "ink_high_noise_low_noise", "clip_L")),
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


def test_pair_with_initials(tmp_path):
    written = {word: write_kohya(tmp_path / f"ink-{word[0].upper()}.safetensors") for word in ("high", "low")}
    assert {file.expert: file.path for file in weights_files(tmp_path)} == written


def test_several_files_that_are_no_pair_are_named(tmp_path):
    for name in ("epoch1", "epoch2"):
        write_kohya(tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match=r"epoch1\.safetensors, epoch2\.safetensors"):
        weights_files(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "c").write_text(json.dumps({"r": 4, "lora_alpha": 2}, indent=1).replace("\n", "\r\n"), encoding)
    assert Strengths(tmp_path / "c", {}).of("a", 4) == 0.5


def strength_of(metadata, layer="a", end="lora_A.weight", **more):
    """The strength of a layer of rank 4, or the alpha tensor that gives it."""
    shapes = {f"{layer}.{end}": [4, 8], f"{layer}.lora_up.weight": [8, 4]} | more
    (delta,) = read_deltas(shapes, Strengths(None, metadata, shapes))
    return delta.alpha or delta.strength


def diffusers_header(**configs):
    entries = {f"{name}.{key}".lstrip("_."): value for name, own in configs.items() for key, value in own.items()}
    return {"lora_adapter_metadata": json.dumps(entries)}


HALF, DOUBLE = {"r": 4, "lora_alpha": 2}, {"r": 4, "lora_alpha": 8}
PATTERNED = DOUBLE | {"alpha_pattern": {"^a.b": 1}}
KOHYA = {"ss_network_module": "networks.lora_flux", "ss_network_alpha": "1", "ss_network_dim": "4"}


@pytest.mark.parametrize(
    ("metadata", "layer", "strength"),
    [
        *(({key: "0.5"}, "a", 0.125) for key in ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha")),
        ({"alpha": "2", "lora_alpha": "2.0", "ss_network_alpha": "None"}, "a", 0.5),
        ({"transformer.lora_alpha": "2", "transformer.r": "8"}, "a", 0.25),
        ({"lora_alpha": "1", "use_rslora": "True"}, "a", 0.5),
        ({"lora_config": json.dumps(HALF)}, "a", 0.5),
        ({"lycoris_config": '{"linear_alpha": 1, "linear_dim": 4}'}, "a", 0.25),
        ({"format": "pt", "rank": "4"}, "a", 1),
        (diffusers_header(unet=PATTERNED, text_encoder=HALF), "unet.a.b", 0.25),
        (diffusers_header(unet=PATTERNED, text_encoder=HALF), "unet.c", 2),
        (diffusers_header(unet=DOUBLE, text_encoder=HALF), "text_encoder.a", 0.5),
        (diffusers_header(unet=DOUBLE, text_encoder=HALF), "lora_te1_a", 0.5),
        (diffusers_header(transformer=DOUBLE), "text_encoder.a", 1),
        (diffusers_header(text_encoder=DOUBLE), "transformer.a", 1),
        (diffusers_header(transformer=DOUBLE) | {"alpha": "8"}, "transformer.a", 2),
        *(
            (diffusers_header(transformer=DOUBLE, text_encoder=HALF), f"{prefix}a", 2)
            for prefix in ("", "diffusion_model.", "base_model.model.", "unet.", "lora_unet_", "transformer_2.")
        ),
        (diffusers_header(transformer=PATTERNED), "diffusion_model.a.b", 0.25),
        (diffusers_header(_=PATTERNED), "transformer.a.b", 0.25),
        (diffusers_header(_=PATTERNED), "c", 2),
        ({"peft_config": '{"r": 8, "lora_alpha": 1}'}, "a", 0.125),
        ({"own_metadata": '{"transformer.r": 8, "transformer.lora_alpha": 1}'}, "a", 0.125),
        ({"settings": '{"lora_alpha": null, "alpha": 3}'}, "a", 1),
        ({"ss_tag_frequency": '{"alpha": 3}'}, "a", 1),
    ],
)
def test_strength_in_the_header(metadata, layer, strength):
    assert strength_of(metadata, layer) == strength


def test_strength_is_not_applied_twice(tmp_path):
    assert strength_of({"alpha": "1", "ss_network_alpha": "Dynamic"}, **{"a.alpha": []}) == "a.alpha"
    assert strength_of(KOHYA, end="lora_down.weight") == 0.25
    assert strength_of(KOHYA, end="lora_A.weight") == 1  # converted, which multiplies it into the weights
    assert Strengths(write_adapter(tmp_path, lora_alpha=2) / "adapter_config.json", {"alpha": "2"}).of("a", 4) == 0.5


@pytest.mark.parametrize(
    ("metadata", "fault"),
    [
        ({"alpha": "1", "lora_alpha": "2"}, "alpha='1' and lora_alpha='2'"),
        ({"ss_network_alpha": "Dynamic"}, "needs one number"),
        ({"alpha": "nan"}, "needs one number"),
        ({"alpha": "1", "rank": "-4"}, "a positive one"),
        ({"lora_config": "r=4"}, "not a JSON object"),
        ({"lora_config": json.dumps(PATTERNED)}, "not read"),
        (diffusers_header(transformer=HALF, transformer_2=DOUBLE), "names neither"),
        ({"config": '{"lora": {"lora_alpha": 2, "r": 4}}'}, "not read"),
        ({"config": '{"lora_alpha": 1}', "alpha": "2"}, "needs one number"),
        (diffusers_header(transformer=PATTERNED), "renamed"),
    ],
)
def test_strength_that_is_not_clear_is_refused(metadata, fault):
    with pytest.raises(ValueError, match=fault):
        strength_of(metadata, "lora_unet_c")


def test_dora_that_has_lost_its_magnitudes_is_refused():
    with pytest.raises(ValueError, match="use_dora, but"):
        strength_of(diffusers_header(transformer=HALF | {"use_dora": True}), "transformer.a")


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
    (delta,) = read_deltas({key.format("down"): [2, 8], key.format("up"): [8, 2]}, Strengths(None, {}))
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
        ({"a.oft_blocks": [8, 2]}, "its method is OFT"),
        ({"a.hada_w1_a": [8, 2]}, "a.hada_w1_a needs hada_w1_a, hada_w1_b"),
        ({"a.hada_w1_a": [8, 2], "a.hada_w1_b": [2, 8], "a.hada_w2_a": [4, 2], "a.hada_w2_b": [2, 8]}, "one size"),
        ({"a.lokr_w1": [2, 2]}, "needs lokr_w1 and lokr_w2"),
        ({"a.lokr_w1": [2, 2], "a.lokr_w2": [4, 4], "a.lokr_w2_a": [4, 1], "a.lokr_w2_b": [1, 4]}, "either whole"),
        ({"a.lokr_w1": [2, 2], "a.lora_A.weight": [2, 8]}, "two adapters"),
        ({"a.dora_scale": [8, 1]}, "a.dora_scale needs a lora_A"),
        ({"a.lora_A.weight": [2, 8], "a.lora_B.weight": [8, 2], "a.dora_scale": [1, 4]}, "does not fit"),
    ],
)
def test_tensors_that_make_no_lora(shapes, fault):
    with pytest.raises(ValueError, match=fault):
        read_deltas(shapes, Strengths(None, {}))


def test_tensors_that_name_both_experts_overrule_the_files_name():
    names = Names({f"{expert}.a.weight": [8, 8] for expert in ("transformer", "transformer_2")})
    deltas = read_deltas({"transformer.a.diff": [8, 8], "transformer_2.a.diff": [8, 8]}, Strengths(None, {}))
    assert names.denoiser_for("low", deltas[:1]) == "transformer_2"
    placed = [
        portion.parameter for delta in deltas for portion in names.portions(delta, names.denoiser_for("low", deltas))
    ]
    assert placed == ["transformer.a.weight", "transformer_2.a.weight"]


@pytest.mark.parametrize(
    ("folder", "expert"), [("ink_low_noise", "low"), ("wan22_low_drift", "low"), ("angle-low", None), ("LOW_key", None)]
)
def test_folder_names_an_expert_only_clearly_and_also_through_a_link(tmp_path, folder, expert):
    (tmp_path / folder).symlink_to(write_adapter(tmp_path / "store"))
    assert weights_files(Path(resolved(str(tmp_path / folder))))[0].expert == expert
    assert weights_files(tmp_path / "store", label=folder)[0].expert == expert


def test_layer_under_the_models_own_name_keeps_its_order():
    """HiDream has the name that other models lost when diffusers swapped the halves."""
    (delta,) = read_deltas({"final_layer.adaLN_modulation.1.diff": [16, 8]}, Strengths(None, {}))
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


def wan(folder, *experts):
    for expert in ("transformer", *experts):
        write_safetensors(folder / expert / "model.safetensors", {"blocks.0.attn2.to_k.weight": [8, 8]})
    return ModelLayers.read(str(folder))


def write_layers(file, layers, last_bytes=b"\1\1\1\1"):
    """Only the last layer's `diff` has a number that may differ from zero."""
    write_safetensors(file, {f"diffusion_model.{layer}.diff": [8, 8] for layer in layers})
    file.write_bytes(file.read_bytes()[:-4] + last_bytes)
    return str(file)


def test_file_that_names_no_expert_is_refused_where_there_are_two(tmp_path):
    file, pair = write_layers(tmp_path / "ink.safetensors", ["blocks.0.cross_attn.k"]), wan(tmp_path, "transformer_2")
    with pytest.raises(BadRequestError, match="put high_noise or low_noise in the name"):
        inspect_adapter("ink", file, pair)
    for model in (wan(tmp_path / "one"), replace(pair, unnamed_expert="low")):
        assert inspect_adapter("ink", file, model).plugin_fault is None


def test_text_encoders_adapter_needs_no_expert():
    deltas = read_deltas({"text_encoder.a.diff": [8, 8]}, Strengths(None, {}))
    assert Names({"transformer.a.weight": [8, 8]}, has_experts=True).denoiser_for(None, deltas) == "transformer"


def test_engines_own_loader_gets_only_what_it_sends_to_the_right_expert(tmp_path):
    model = wan(tmp_path, "transformer_2")
    high, low = (
        inspect_adapter("ink", str(write_adapter(tmp_path / name, layer="blocks.0.attn2.to_k")), model)
        for name in ("high_noise", "low_noise")
    )
    assert (high.engine_fault, low.plugin_fault) == (None, None)
    assert "begin with 'transformer_2.'" in low.engine_fault


@pytest.mark.parametrize(
    ("layers", "last_bytes", "is_taken"),
    [
        (["blocks.0.cross_attn.k", "blocks.0.cross_attn.k_img"], b"\1\1\1\1", True),
        (["blocks.0.cross_attn.k", "other"], b"\0\0\0\0", True),
        (["blocks.0.cross_attn.k", "other"], b"\0\0\0\x80", True),
        (["blocks.0.cross_attn.k", "other"], b"\0\0\x80\0", False),
        (["blocks.0.cross_attn.k_img"], b"\1\1\1\1", False),
    ],
)
def test_surplus(tmp_path, layers, last_bytes, is_taken):
    model, file = wan(tmp_path / "model"), write_layers(tmp_path / "ink.safetensors", layers, last_bytes)
    if is_taken:
        assert inspect_adapter("ink", file, model).plugin_fault is None
    else:
        with pytest.raises(BadRequestError, match=f"no place for the tensor diffusion_model.{layers[-1]}"):
            inspect_adapter("ink", file, model)


@pytest.mark.parametrize(
    ("config", "more", "sign"),
    [
        ({"use_dora": True}, {"a.lora_magnitude_vector": [8]}, "use_dora"),
        ({}, {"a.lora_magnitude_vector": [8]}, "the DoRA tensor a.lora_magnitude_vector"),
        ({}, {"b.lokr_w1": [2, 2], "b.lokr_w2": [4, 4]}, "the LoKr tensor b.lokr_w1"),
        ({"peft_type": "LOHA", "alpha": 4}, {}, "the peft_type LOHA"),
    ],
)
def test_engines_own_loader_gets_only_plain_lora(tmp_path, config, more, sign):
    file = write_adapter(tmp_path, **config) / "adapter_model.safetensors"
    write_safetensors(file, {"a.lora_A.weight": [4, 8], "a.lora_B.weight": [8, 4]} | more)
    adapter = inspect_adapter("ink", str(tmp_path), ModelLayers())
    assert adapter.plugin_fault is None
    assert f"it has {sign}, and the engine's own loader takes only plain LoRA" == adapter.engine_fault
