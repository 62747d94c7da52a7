"""Reads the strength that PEFT's configuration, or a file's own header, gives each layer."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from omni_sm_serve.adapters.engine_names import former_name
from omni_sm_serve.adapters.files import CONFIG
from omni_sm_serve.errors import quoted

PEFT_PREFIX = "base_model.model."
_METADATA = "lora_adapter_metadata"
# The entries of a header that state one alpha, or one rank, for all layers.
_ALPHAS = ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha", "linear_alpha")
_RANKS = ("r", "rank", "lora_rank", "network_dim", "ss_network_dim", "linear_dim")
# These entries hold such entries in turn, as JSON. So does any other that has PEFT's name for the alpha.
_NESTED = ("lora_config", "lycoris_config")
_HAS_ALPHA = re.compile(r'\s*\{.*[".]lora_alpha"\s*:\s*"?\d', re.DOTALL)
# What other tools write in place of diffusers' name for a component.
_DENOISER = re.compile(r"(transformer(_2)?|unet|(model\.)?diffusion_model)\.|(lora_unet|lora_transformer|lycoris)_")
_ENCODERS = {
    "text_encoder": re.compile(r"text_encoder\.|lora_te1?_|text_encoders\.clip_l\."),
    "text_encoder_2": re.compile(r"text_encoder_2\.|lora_te2_|text_encoders\.clip_g\."),
    "text_encoder_3": re.compile(r"text_encoder_3\.|lora_te3_|text_encoders\.t5xxl\."),
}
_PLAIN_NAME = re.compile(r"[\w.]+")
_BAD_NUMBERS = (
    "lora_alpha must be a number and r a positive one, and alpha_pattern and rank_pattern must map patterns to "
    "positive numbers"
)
_REMEDY = "give each layer an alpha tensor"

Config = dict[str, Any]


def read_config(file: Path) -> Config:
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{CONFIG} is not JSON ({error})") from None
    return _checked(config, CONFIG)


def peft_type(config: Config) -> str:
    return str(config.get("peft_type", "LORA")).upper()


def _checked(config: Any, source: str) -> Config:
    config = dict(config) if isinstance(config, dict) else {}
    if peft_type(config) not in ("LORA", "LOHA", "LOKR"):
        raise ValueError(f"its peft_type is {config['peft_type']!r}, not LORA, LOHA or LOKR")
    alpha = "lora_alpha" if peft_type(config) == "LORA" else "alpha"
    if missing := [key for key in ("r", alpha) if key not in config]:
        raise ValueError(f"{source} lacks {', '.join(missing)}")
    if config.get("modules_to_save") or config.get("bias") not in (None, "none"):
        raise ValueError("it replaces weights of the model (modules_to_save or bias), which is not supported")
    return {**config, "lora_alpha": config[alpha]}


class Strengths:
    """Gives each layer without an alpha tensor the strength that its file states. Raises where that is not clear."""

    def __init__(self, config: Path | None, metadata: Mapping[str, str], keys: Collection[str] = ()) -> None:
        """`metadata` and `keys` are those of the weights' header."""
        self._has_config = config is not None
        self._configs = {"": read_config(config)} if config else _configs_in(metadata)
        self._by_config = {component: by_config(own) for component, own in self._configs.items()}
        self._header = dict(metadata)
        # kohya's trainers write an alpha tensor for each layer. Its converter to PEFT's names multiplies those into
        # the weights, and keeps the header.
        if "ss_network_module" in metadata and any(".lora_A" in key for key in keys):
            self._header.pop("ss_network_alpha", None)
        # The components whose configuration was used for a layer under another prefix than its own.
        self._renamed: set[str] = set()

    def of(self, layer: str, rank: int) -> float:
        """Returns the layer's strength. Without a rank, as in a LoKr of two whole factors, only PEFT applies one."""
        component, inner, is_renamed = self._locate(layer)
        if component is not None:
            self._renamed.update([component] if is_renamed else [])
            return self._by_config[component](inner)
        if not rank or (alpha := self._stated(_ALPHAS)) is None:
            return 1.0
        is_rslora = any(key.endswith("use_rslora") and str(it).lower() == "true" for key, it in self._entries.items())
        return by_config({"lora_alpha": alpha, "r": self._stated(_RANKS) or rank, "use_rslora": is_rslora})(layer)

    def is_dora(self, layer: str) -> bool:
        """Returns whether the layer's own configuration says that it has magnitudes."""
        component = "" if self._has_config else layer.partition(".")[0]
        return bool(self._configs.get(component, self._configs.get("", {})).get("use_dora"))

    def check_patterns(self, layers: Collection[str]) -> None:
        """Raises if renaming the layers has left one of the patterns that `of` has used without a match."""
        names = [self._locate(layer)[1] for layer in layers] if self._renamed else []
        for config in (self._configs[component] for component in self._renamed):
            for pattern in (*(config.get("alpha_pattern") or ()), *(config.get("rank_pattern") or ())):
                if not any(map(_by_pattern({pattern: 1}, 0), names)):
                    raise ValueError(
                        f"its {_METADATA} has a strength for {quoted(pattern)}, but its tensors have been renamed and "
                        f"none has that name; {_REMEDY}"
                    )

    def _locate(self, layer: str) -> tuple[str | None, str, bool]:
        """Returns the component that configures a layer, the layer's name in it, and whether its prefix differs."""
        if self._has_config:
            return "", layer, False
        layer = layer.removeprefix(PEFT_PREFIX)
        first, _, inner = layer.partition(".")
        if first in self._configs:
            return first, inner, False
        for encoder, sign in _ENCODERS.items():
            if found := sign.match(layer):
                return next((name for name in (encoder, "") if name in self._configs), None), layer[found.end() :], True
        others = [name for name in self._configs if name not in _ENCODERS]
        inner = layer[found.end() :] if (found := _DENOISER.match(layer)) else layer
        if len({self._by_config[name](inner) for name in others}) > 1:
            raise ValueError(
                f"its {_METADATA} has different strengths for {' and '.join(others)}, and {layer} names neither; "
                f"{_REMEDY}"
            )
        return next(iter(others), None), inner, inner != layer or others != [""]

    @cached_property
    def _entries(self) -> dict[str, Any]:
        others = [name for name, text in self._header.items() if name != _METADATA and _HAS_ALPHA.match(str(text))]
        nested = {name: _json_object(self._header, name) for name in (*_NESTED, *others)}
        is_deeper = any(not any(key.endswith("lora_alpha") for key in nested[name]) for name in others)
        if is_deeper or any(own.get("alpha_pattern") or own.get("rank_pattern") for own in nested.values()):
            raise ValueError(f"its header states strengths in a form that is not read; {_REMEDY}")
        return {f"{name}.{key}": value for name, own in nested.items() for key, value in own.items()} | self._header

    def _stated(self, names: Collection[str]) -> float | None:
        """Returns the number that the header has under these names, which may follow a component's."""
        stated = {key: value for key, value in self._entries.items() if key.rpartition(".")[2] in names}
        stated = {key: value for key, value in stated.items() if str(value) not in ("None", "")}
        try:
            numbers = {float(value) for value in stated.values()}
        except (TypeError, ValueError):
            numbers = {math.nan}
        if len(numbers) > 1 or not all(map(math.isfinite, numbers)):
            said = " and ".join(f"{key}={quoted(value)}" for key, value in stated.items())
            raise ValueError(f"its header has {said}, where its strength needs one number; {_REMEDY}")
        return next(iter(numbers), None)


def _json_object(metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata.get(name, "{}")))
    except (ValueError, TypeError):
        raise ValueError(f"its {name} is not a JSON object") from None


def _configs_in(metadata: Mapping[str, str]) -> dict[str, Config]:
    """Returns diffusers' configuration for each component, as in "transformer.r". A lone model's has no prefix."""
    configs: dict[str, Config] = {}
    for key, value in _json_object(metadata, _METADATA).items():
        component, _, name = key.rpartition(".")
        configs.setdefault(component, {})[name] = value
    return {component: _checked(own, _METADATA) for component, own in configs.items()}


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
            rank = rank_of(layer)
            strength = alpha_of(layer) / math.pow(rank, power) if rank > 0 else math.nan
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
