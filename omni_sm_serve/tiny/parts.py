"""Holds the sizes, templates and helpers that several of the larger families' tiny models share."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

DECODER = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
ECHO = "{{ messages[0].content }}"
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\n' }}"
)
ATTENTION = ("to_q", "to_k", "to_v")


def awaken(module: Any) -> Any:
    """Draws the parameters that start at zero. While gates are zero, no prompt or adapter changes the result."""
    for parameter in module.parameters():
        if not parameter.any() or not parameter.isfinite().all():
            torch.nn.init.normal_(parameter, std=0.1)
    return module


def bare_adapter(
    file: Path, transformer: Any, ends: tuple[str, ...], prefix: str = "", kohya: bool = False, rank: int = 4
) -> None:
    """Writes one file for the layers whose names end so. With `kohya` it has lora_down, lora_up and alpha."""
    down, up = ("lora_down", "lora_up") if kohya else ("lora_A", "lora_B")
    weights = {}
    for name, layer in transformer.named_modules():
        if isinstance(layer, torch.nn.Linear) and name.endswith(ends):
            weights[f"{prefix}{name}.{down}.weight"] = torch.randn(rank, layer.in_features) * 0.2
            weights[f"{prefix}{name}.{up}.weight"] = torch.randn(layer.out_features, rank) * 0.2
            if kohya:
                weights[f"{prefix}{name}.alpha"] = torch.tensor(rank / 2)
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, file)
