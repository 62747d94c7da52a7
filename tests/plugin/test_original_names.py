"""Our table against diffusers' converters of whole checkpoints, which know every layer."""

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from diffusers.loaders.lora_conversion_utils import _convert_unet_lora_key, _maybe_map_sgm_blocks_to_diffusers

from omni_sm_serve.adapters.deltas import Delta, size_of
from omni_sm_serve.adapters.names import Names
from omni_sm_serve.models import flux, flux2, sd3, sdxl, wan

SMALL = {"num_attention_heads": 2, "attention_head_dim": 16}
FAMILIES = {
    "SD3": (
        lambda: diffusers.SD3Transformer2DModel(
            num_layers=2, caption_projection_dim=32, qk_norm="rms_norm", dual_attention_layers=(0,), **SMALL
        ),
        converters.convert_sd3_transformer_checkpoint_to_diffusers,
    ),
    "FLUX": (  # its converter needs the real width
        lambda: diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True).bfloat16(),
        converters.convert_flux_transformer_checkpoint_to_diffusers,
    ),
    "FLUX_2": (
        lambda: diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1, **SMALL),
        converters.convert_flux2_transformer_checkpoint_to_diffusers,
    ),
    "WAN": (
        lambda: diffusers.WanVACETransformer3DModel(
            num_layers=2, vace_layers=[0], ffn_dim=64, image_dim=24, added_kv_proj_dim=32, **SMALL
        ),
        converters.convert_wan_transformer_to_diffusers,
    ),
}


def original_tensors(family, shapes):
    """Yields (layer, "weight" or "bias", key in the original checkpoint, shape) for all that the table knows."""
    for template, parts in {"FLUX": flux, "SD3": sd3, "FLUX_2": flux2, "WAN": wan}[family].LAYERS.items():
        for layer in {template.replace("#", number): number for number in "01"}.items():
            for kind, end in (("weight", ".weight"), ("bias", ".bias"), ("weight", "")):
                own = [shapes.get(part.replace("#", layer[1]) + end) for part in parts.split()]
                if all(own):
                    key = layer[0] + (".scale" if layer[0].endswith(("query_norm", "key_norm")) else end)
                    yield layer[0], kind, key, (sum(shape[0] for shape in own), *own[0][1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_table_places_every_parameter_where_diffusers_does(family):
    build, convert = FAMILIES[family]
    with torch.device("meta"):
        shapes = {name: tuple(value.shape) for name, value in build().state_dict().items()}
    names = Names({f"transformer.{name}": shape for name, shape in shapes.items()})
    kept = [name for name in shapes if name.startswith(("patch_embedding", "vace_patch_embedding"))]
    kept += [name for name in shapes if family == "SD3" and name.startswith("context_embedder")]
    original, ours = {name: torch.randn(shapes[name]) for name in kept}, {}
    for layer, kind, key, shape in original_tensors(family, shapes):
        original[key] = tensor = torch.randn(shape[0], *[1] * (len(shape) - 1)).expand(shape)
        for portion in names.portions(Delta(layer, kind, size_of(shape), key), "transformer"):
            rows = tensor[portion.rows]
            ours[portion.parameter.removeprefix("transformer.")] = (
                rows.roll(len(rows) // 2, 0) if portion.halves_swapped else rows
            )
    assert shapes.keys() - ours.keys() - {"pos_embed.pos_embed"} == set(kept)
    theirs = convert(original | ({"pos_embed": torch.zeros(1)} if family == "SD3" else {}))
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []


def test_sdxl_names_are_those_that_diffusers_gives():
    keys = {"lora_unet_" + name.replace("#", "1").replace(".", "_"): own for name, own in sdxl.LAYERS.items()}
    tensors = {f"{key}.lora_down.weight": own.replace("#", "1") for key, own in keys.items()}
    config = type("Config", (), {"layers_per_block": 2})
    for key, own in _maybe_map_sgm_blocks_to_diffusers(tensors, config).items():
        theirs = _convert_unet_lora_key(key).replace(".processor", "").replace("to_out_lora", "to_out.0_lora")
        assert theirs in (f"{own}.lora.down.weight", f"{own}_lora.down.weight")
        layer = "lora_unet_" + next(name for name, it in sdxl.LAYERS.items() if it.replace("#", "1") == own)
        delta = Delta(layer.replace("#", "1").replace(".", "_"), "weight", (2, 2), key)
        assert Names({f"unet.{own}.weight": (2, 2)}).portions(delta, "unet")
