"""Validates an adapter for the engine's own loader, which is used where the plugin is not, and silently skips much."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path

from omni_sm_serve.adapters.deltas import method_of
from omni_sm_serve.adapters.engine_names import check_names
from omni_sm_serve.adapters.experts import Expert, no_expert
from omni_sm_serve.adapters.files import CONFIG, PEFT_WEIGHTS, read_header, weights_files
from omni_sm_serve.adapters.layers import ModelLayers, Size
from omni_sm_serve.adapters.strength import PEFT_PREFIX, Config, by_config, peft_type, read_config
from omni_sm_serve.errors import quoted
from omni_sm_serve.protocol.values import each

MAX_RANK = 512
_MATRIX = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")


def check_for_engine(path: Path, model: ModelLayers) -> tuple[int, set[str]]:
    """Returns the rank, and the layers that the engine would wrap or fill. Raises ValueError for a bad adapter."""
    weights = weights_files(path)[0]
    if not path.is_dir() or weights.path.name not in PEFT_WEIGHTS:
        raise ValueError(f"the engine's own loader takes only PEFT directories, with {CONFIG} and {PEFT_WEIGHTS[0]}")
    config = _config(path / CONFIG)
    layers = {} if weights.is_pickle else _layers(weights.path)  # only torch can read a pickle
    model.check_fit(layers)
    _check_one_strength(config, layers)
    check_names(layers)
    _check_short_names(layers, model)
    if model.has_experts:
        _check_expert(layers, weights.expert)
    return config["r"], {*map(str, each(config["target_modules"])), *layers}


def _config(file: Path) -> Config:
    config = read_config(file)
    try:
        json.loads(file.read_text(encoding="utf-8"))  # as the engine does
    except ValueError:
        raise ValueError(f"{CONFIG} is not JSON in plain UTF-8") from None
    if config.get("use_dora") or peft_type(config) != "LORA":
        raise _not_plain("use_dora" if config.get("use_dora") else f"the peft_type {peft_type(config)}")
    if "target_modules" not in config:
        raise ValueError(f"{CONFIG} lacks target_modules")
    if type(config["r"]) is not int or not 1 <= config["r"] <= MAX_RANK:
        raise ValueError(f"its rank r is {config['r']!r}, and the engine takes 1 to {MAX_RANK}")
    return config


def _not_plain(sign: str) -> ValueError:
    return ValueError(f"it has {sign}, and the engine's own loader takes only plain LoRA")


def _layers(file: Path) -> dict[str, Size]:
    tensors = read_header(file).tensors
    pairs: dict[str, dict[str, list[int]]] = {}
    for key, (_, shape, _) in tensors.items():
        if (method := method_of(key)) not in (None, "LoRA"):
            raise _not_plain(f"the {method} tensor {key}")
        if (matrix := _MATRIX.fullmatch(key)) and len(shape) >= 2:
            pairs.setdefault(matrix[1], {})[matrix[2]] = shape
    if not pairs:
        raise ValueError(
            f"{file.name} has tensors such as {quoted(next(iter(tensors), ''))}, and none that ends in "
            "lora_A.weight or lora_B.weight; convert it to PEFT's format"
        )
    for layer, pair in pairs.items():
        if len(pair) < 2 or pair["A"][0] != pair["B"][1]:
            raise ValueError(f"{layer} needs a lora_A and a lora_B of the same rank")
        if len(pair["A"]) > 2:
            raise ValueError(f"{layer} is a convolution, which the engine would leave out")
    return {layer: (pair["B"][0], pair["A"][1]) for layer, pair in pairs.items()}


def _check_expert(layers: Collection[str], expert: Expert | None) -> None:
    """Raises unless the layers go to the expert that they are for. The engine reads only their prefixes."""
    prefixes = {layer.removeprefix(PEFT_PREFIX).partition(".")[0] for layer in layers}
    if "transformer_2" in prefixes:
        return
    if expert is None:
        raise no_expert()
    own = "transformer" if expert == "high" else "transformer_2"
    if prefixes - {own}:
        raise ValueError(
            f"it is for the expert for {expert} noise, which the engine's own loader can tell only if its layers' "
            f"names begin with '{own}.'"
        )


def _check_one_strength(config: Config, layers: Collection[str]) -> None:
    """Raises if the config gives a layer its own strength, as the engine scales every layer by lora_alpha / r."""
    strength_of = by_config(config)
    common = by_config(config | {"alpha_pattern": None, "rank_pattern": None})("")
    for name in layers or [*(config.get("alpha_pattern") or ()), *(config.get("rank_pattern") or ())]:
        if not math.isclose(strength_of(name), common):
            raise ValueError(
                f"alpha_pattern or rank_pattern gives {name.removeprefix(PEFT_PREFIX)} a strength of its own, which "
                "the engine would ignore; multiply that into the layer's lora_B and remove the patterns"
            )


def _check_short_names(layers: Collection[str], model: ModelLayers) -> None:
    """Raises if a top-level layer's name also ends an inner layer's, as FLUX's `proj_out` does.

    The engine would apply its tensors to both.
    """
    for layer in layers:
        name = layer.removeprefix(PEFT_PREFIX)
        if "." not in name and name in model.sizes:
            twins = (other for other in model.sizes if other.endswith(f".{name}") and other.count(".") > 1)
            if twin := next(twins, None):
                raise ValueError(f"the engine would also apply the weights of {name} to {twin}")
