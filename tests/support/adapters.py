"""PEFT directories and model files, written without torch."""

import json
import math


def write_safetensors(file, shapes, dtype="F32", metadata=None):
    header, end = {"__metadata__": metadata or {}}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + 4 * math.prod(shape)]}
    text = json.dumps(header).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))


def write_adapter(folder, rank=4, layer="transformer_blocks.0.attn.to_q", width=8, **config):
    key = f"base_model.model.transformer.{layer}"
    shapes = {f"{key}.lora_A.weight": [rank, width], f"{key}.lora_B.weight": [width, rank]}
    write_safetensors(folder / "adapter_model.safetensors", shapes)
    base = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [layer.rpartition(".")[2]]}
    (folder / "adapter_config.json").write_text(json.dumps(base | config))
    return folder


def write_kohya(file, rank=4, layer="transformer_blocks_0_attn_to_q"):
    key = f"lora_unet_{layer}"
    write_safetensors(
        file, {f"{key}.lora_down.weight": [rank, 8], f"{key}.lora_up.weight": [8, rank], f"{key}.alpha": []}
    )
    return file
