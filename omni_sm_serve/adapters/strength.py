"""Reads PEFT's configuration, and computes the strength that it gives each layer."""

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from omni_sm_serve.adapters.engine_names import former_name
from omni_sm_serve.adapters.files import CONFIG

PEFT_PREFIX = "base_model.model."
_METADATA = "lora_adapter_metadata"
_PLAIN_NAME = re.compile(r"[\w.]+")
_BAD_NUMBERS = (
    "lora_alpha must be a number and r a positive one, and alpha_pattern and rank_pattern must map patterns to "
    "positive numbers"
)

Config = dict[str, Any]
Strengths = Callable[[str], float | None]


def read_config(file: Path) -> Config:
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{CONFIG} is not JSON ({error})") from None
    return _checked(config, CONFIG)


def _checked(config: Any, source: str) -> Config:
    if isinstance(config, dict) and str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise ValueError(f"its peft_type is {config['peft_type']!r}, not LORA")
    if missing := [key for key in ("r", "lora_alpha") if not isinstance(config, dict) or key not in config]:
        raise ValueError(f"{source} lacks {', '.join(missing)}")
    if config.get("use_dora"):
        raise ValueError("it is a DoRA (use_dora), which is not supported")
    if config.get("modules_to_save") or config.get("bias") not in (None, "none"):
        raise ValueError("it replaces weights of the model (modules_to_save or bias), which is not supported")
    return dict(config)


def file_strengths(config: Path | None, metadata: Mapping[str, str]) -> Strengths:
    """Returns a function from a layer's name in the file to its strength, or to None if nothing configures it."""
    if config:
        return by_config(read_config(config))
    try:
        entries = dict(json.loads(metadata.get(_METADATA, "{}")))
    except (ValueError, TypeError):
        raise ValueError(f"its {_METADATA} is not a JSON object") from None
    # diffusers writes one configuration for each component, as in "transformer.r". That of a lone model has no prefix.
    configs: dict[str, Config] = {}
    for key, value in entries.items():
        component, _, name = key.rpartition(".")
        configs.setdefault(component, {})[name] = value
    strengths = {component: by_config(_checked(own, _METADATA)) for component, own in configs.items()}

    def strength_of(layer: str) -> float | None:
        component, _, inner = layer.partition(".")
        if component in strengths:
            return strengths[component](inner)
        return strengths[""](layer) if "" in strengths else None

    return strength_of


def by_config(config: Config) -> Callable[[str], float]:
    power = 0.5 if config.get("use_rslora") else 1
    try:
        alpha_of = _by_pattern(config.get("alpha_pattern") or {}, config["lora_alpha"])
        rank_of = _by_pattern(config.get("rank_pattern") or {}, config["r"])
    except (TypeError, AttributeError, RecursionError, re.error):
        raise ValueError(_BAD_NUMBERS) from None

    def strength_of(layer: str) -> float:
        layer = layer.removeprefix(PEFT_PREFIX)
        try:
            strength = alpha_of(layer) / math.pow(rank_of(layer), power)
        except (TypeError, ValueError, ArithmeticError):
            strength = math.nan
        if not math.isfinite(strength):
            raise ValueError(_BAD_NUMBERS)
        return strength

    return strength_of


def _by_pattern(values: dict[str, float], default: float) -> Callable[[str], float]:
    """Returns a function that gives a layer the value of the first pattern to match its name's end, as PEFT does."""
    if not values:
        return lambda _: default
    order = {key: index for index, key in enumerate(values.keys())}
    # Hundreds of plain names are common, and too slow to search for one by one.
    patterns = {key: re.compile(rf"(?:^|\.)(?:{key})$") for key in values if not _PLAIN_NAME.fullmatch(key)}

    def value_of(layer: str) -> float:
        names = {layer, former_name(layer)}  # the tensors may have been renamed, and the patterns not
        endings = (name.split(".", cut)[-1] for name in names for cut in range(name.count(".") + 1))
        keys = [key for key in endings if key in values]
        keys += [key for key, pattern in patterns.items() if any(map(pattern.search, names))]
        return values[min(keys, key=order.__getitem__)] if keys else default

    return value_of
