"""Holds what is known of each model family, one module for each. No module outside tests a model's name.

Any module here that defines `FAMILY` is found without being listed. A model that no family claims is served with the
defaults of `Traits`. Nothing here imports torch: code that needs it is in `plugins/models`, under the same name.
"""

import functools
import pkgutil
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

from omni_sm_serve.models.family import Family, Kind, Preset, Traits

# The engine does not say which route a pipeline serves, but the names of its classes follow a convention.
_TAKES_AN_IMAGE = re.compile("Edit|Kontext|Layered|ImageToVideo|I2V")
_MAKES_SOUND = re.compile("Audio|Sound")
_STEPS_IN_NAME = re.compile(r"(?<![\d.])([1-9]\d?)[-_]?steps?(?![a-z])", re.IGNORECASE)
_ANY_STEPS = re.compile(r"\d[-_]?steps?(?![a-z])", re.IGNORECASE)
_KIND_WORDS: dict[Kind, str] = {
    "speech": "tts|voice|speech",
    "video": r"[tis]2v|video|\bwan|\bltx",
    "chat": "qwen.*omni",
}
_UNKNOWN = Family("unknown")


@functools.cache
def families() -> tuple[Family, ...]:
    modules = (import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return tuple(module.FAMILY for module in modules if hasattr(module, "FAMILY"))


def presets() -> dict[str, Preset]:
    return {name: preset for family in families() for name, preset in family.presets.items()}


def preset_for_short_name(model: str) -> Preset | None:
    """Returns the preset that has this short name. A hub id gives None, as it must not bring a preset's settings."""
    return presets().get(model.lower())


def find_preset(model: str) -> Preset | None:
    """Returns the preset that has this short name or hub id."""
    return next((it for name, it in presets().items() if model.lower() in (name, it.hub_id.lower())), None)


def hub_id(model: str) -> str:
    """Returns the hub id for a preset's short name, and any other name as it is."""
    preset = preset_for_short_name(model)
    return preset.hub_id if preset else model


def kind_of(names: Iterable[str]) -> Kind | None:
    """Returns what a model makes, if one of its names shows that. It serves where the model itself is not at hand."""
    for name in names:
        if preset := find_preset(name):
            return preset.kind
        for kind, words in _KIND_WORDS.items():
            if re.search(words, name, re.IGNORECASE):
                return kind
    return None


@functools.cache
def of_pipeline(name: str) -> tuple[Family, Traits]:
    """Returns the family and the traits of a diffusion pipeline, given its name in the engine or its class's name."""
    for family in families():
        for pattern, traits in family.pipelines.items():
            if fnmatchcase(family.engine_names.get(name, name), pattern):
                return family, traits
    return _UNKNOWN, Traits()


def of_model_type(model_type: str | None) -> Family:
    """Returns the family of an autoregressive model, given the `model_type` in its config.json."""
    return next((family for family in families() if model_type in family.model_types), _UNKNOWN)


def is_language_model(has_model_index: bool, config_keys: Collection[str] | None) -> bool:
    """Returns whether a checkpoint has no diffusion pipeline, given the keys of its config.json if it has one."""
    return not has_model_index and config_keys is not None and "vae_config" not in config_keys


def usually_takes_an_image(pipeline: str) -> bool:
    return bool(_TAKES_AN_IMAGE.search(pipeline))


def makes_sound_effects(pipeline: str) -> bool:
    return bool(_MAKES_SOUND.search(pipeline))


def distilled_settings(pipeline: str, names: Iterable[str], adapters: Iterable[str]) -> dict[str, float]:
    """Returns the published settings if one of the checkpoint's names, or a distilling adapter's, shows which apply."""
    family, traits = of_pipeline(pipeline)
    for adapter in adapters:
        # The innermost name with any steps decides, so that a file of 2,500 training steps outranks its folder.
        name = next(filter(_ANY_STEPS.search, reversed(Path(adapter).parts)), "")
        if found := _STEPS_IN_NAME.search(name):
            no_guidance = {traits.guidance.field: traits.guidance.off_at} if traits.guidance else {}
            return {"num_inference_steps": int(found[1]), **no_guidance}
    text = " ".join(names).lower()
    return next((dict(settings) for pattern, settings in family.distilled.items() if re.search(pattern, text)), {})


def required_folder_name(model: str) -> str | None:
    """Returns the name that the model's folder must have for the engine to recognise it, if it needs one.

    On SageMaker the folder is always called `model`.
    """
    for family in families():
        for name, fits in family.folder_names.items():
            if fits(Path(model)):
                return name
    return None


def reports_token_limit(error: str) -> bool:
    """Returns whether the engine's error says that speech has ended at its limit of tokens."""
    return any(sign in error for family in families() for sign in family.token_limit_errors)
