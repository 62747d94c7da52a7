"""Stable Diffusion XL makes images from text."""

from collections.abc import Iterator

from omni_sm_serve.models.family import Family, Traits


def _attention_layers() -> Iterator[tuple[str, str]]:
    """Yields both names of each layer in an attention block. Only the blocks themselves were renamed."""
    blocks = {"middle_block.1": "mid_block.attentions.0"}
    blocks |= {f"input_blocks.{n + 1}.1": f"down_blocks.{n // 3}.attentions.{n % 3}" for n in (3, 4, 6, 7)}
    blocks |= {f"output_blocks.{n}.1": f"up_blocks.{n // 3}.attentions.{n % 3}" for n in range(6)}
    attention = [f"attn{n}.{layer}" for n in (1, 2) for layer in ("to_q", "to_k", "to_v", "to_out.0")]
    layers = ["proj_in", "proj_out", *(f"transformer_blocks.#.{n}" for n in (*attention, "ff.net.0.proj", "ff.net.2"))]
    return ((f"{original}.{layer}", f"{own}.{layer}") for original, own in blocks.items() for layer in layers)


LAYERS = dict(_attention_layers())


FAMILY = Family(
    "sdxl",
    pipelines={"StableDiffusionXLPipeline": Traits(image_input="never")},
    original_layer_names=(LAYERS,),
    renamed_layers={r"\.attentions\..+\.ff\.net\.0\.proj$": {"ff.net.0": "ff.geglu", "ff.net.2": "ff.out_proj"}},
    redundant_files=("sd_xl_*.safetensors",),
)
