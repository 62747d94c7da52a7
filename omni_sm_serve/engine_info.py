"""Finds out what the running engine and its model can do. The engine registers every route for every model."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

from omni_sm_serve import models
from omni_sm_serve.logs import log
from omni_sm_serve.models.family import Guidance, Traits
from omni_sm_serve.plugin_api import (
    ABILITIES_METHOD,
    ALL_MODELS,
    AUTOREGRESSIVE,
    LARGE_PARTS,
    STAGES_SWITCH,
    SWITCH,
    WITH_NAMED_ADAPTERS,
    LoraWay,
    ask_workers,
    fusing_obstacle,
    is_applied,
    missing_guards,
    way_of_workers,
)
from omni_sm_serve.settings import switched_on

PROFILE_PATH = "/omni-sm-serve/profile"


@dataclass(frozen=True)
class Abilities:
    """Describes what the loaded model can do. None means unknown, and then no request is refused for it."""

    # Some of "image", "video", "audio" and "text".
    outputs: tuple[str, ...] | None = None
    # "usual" is a guess from the pipeline's name, which guides the warm-up and refuses nothing.
    image_input: Literal["never", "usual", "needed"] | None = None
    most_images: int | None = None
    reads_video: bool = True
    image_fit: Literal["crop", "resize"] | None = None
    # Whether it takes references, a source video and a mask, alone or together.
    takes_conditions: bool = False
    # Whether it reads an edit's mask_image and reference_image, and the largest result that it then makes.
    reads_mask: bool | None = None
    max_masked_pixels: int | None = None
    uses_alpha: bool | None = None
    size_multiple: int | None = None
    # Whether the model rounds any other size down to a multiple, instead of failing.
    rounds_size: bool = True
    max_pixels: int | None = None
    usual_frames: int | None = None
    # A video has one frame more than a multiple of this.
    frame_multiple: int | None = None
    chooses_length: bool = False
    guidance: Guidance | None = None
    unread_fields: tuple[str, ...] = ()
    outputs_at_once: int | None = None
    sample_rate: int | None = None
    # Where a speech model's voice must come from, and the `task_type` that its requests must have.
    voice_source: Literal["built_in", "clip", "description"] | None = None
    task_type: str | None = None
    # Whether it clones a clip only together with the clip's words.
    needs_transcript: bool = False
    # Set if it takes languages as ISO 639 codes, and not by name: each code for which it has another.
    language_codes: tuple[tuple[str, str], ...] | None = None
    # What else it takes for a language, in lower case.
    dialects: tuple[str, ...] = ()
    chat_obstacle: str | None = None
    # Whether a render ends when its callers have left.
    stops_renders: bool = False
    # The fields that chat hands to a diffusion stage. Its schema does not list them.
    chat_fields: tuple[str, ...] = ()


@dataclass(frozen=True)
class EngineProfile:
    """Describes how the engine is set up. The defaults are the cautious ones, for an engine that reports nothing."""

    version: str | None = None
    # "diffusion" is exactly one stage, a diffusion one; "mixed" has stages of both kinds.
    kind: Literal["diffusion", "autoregressive", "mixed", "unknown"] = "unknown"
    main_route: str | None = None
    mixed_references: bool = False
    # Whether the plugin has lifted the limit on a form's text parts.
    takes_large_parts: bool = False
    batch_size: int = 1
    replicas: int = 1
    speech_batch_items: int = 32
    lora_backend: str | None = None
    lora_path: str | None = None
    lora_scale: float = 1.0
    lora_way: LoraWay = "engine"
    # Why `lora_way` is not "fused".
    lora_way_reason: str = "the engine does not report the plugin"
    stages: int = 1
    # Whether the first stage, if it is autoregressive, runs with LoRA.
    takes_named_adapters: bool = True
    # For the diffusion stage: --default-sampling-params, over the published settings of a distilled model.
    sampling_defaults: dict[str, int | float] = field(default_factory=dict)
    abilities: Abilities = field(default_factory=Abilities)
    # A sentence for each guard that the model needs, but that does not fit the engine.
    missing_guards: tuple[str, ...] = ()


@dataclass
class EngineFacts:
    """Holds all that the gateway has learned from the engine. Only `FactLoader` writes it."""

    profile: EngineProfile = field(default_factory=EngineProfile)
    # The base model's names in the engine's /v1/models.
    base_names: list[str] = field(default_factory=list)
    # The adapters that an autoregressive stage knows by name.
    loaded_adapters: frozenset[str] = frozenset()
    # The engine's OpenAPI document, and from it the fields of each path's body.
    schema: dict[str, Any] = field(default_factory=dict)
    field_names: dict[str, frozenset[str]] = field(default_factory=dict)
    # The rate in the header of the warm-up's WAV.
    heard_sample_rate: int | None = None

    def sample_rate_for(self, fields: Mapping[str, Any]) -> int | None:
        """Returns the rate of the speech that a request with these fields gets, if that is known."""
        asked = fields.get("sample_rate")
        if isinstance(asked, int) and "sample_rate" in self.field_names.get("/v1/audio/speech", ()):
            return asked
        return self.profile.abilities.sample_rate or self.heard_sample_rate


def engine_version() -> str | None:
    """Returns the version of vLLM-Omni in this environment, if it is installed."""
    try:
        return version("vllm-omni")
    except PackageNotFoundError:
        return None


async def read_profile(state: Any) -> EngineProfile | None:
    """Reads the `app.state` of the engine's own process. Any other state gives None."""
    client = getattr(state, "engine_client", None)
    engine = getattr(client, "engine", None)
    stages = getattr(engine, "stage_metadata", None)
    if client is None or not stages:
        return None
    diffusion = [stage.stage_type == "diffusion" for stage in stages]
    # Which of these holds a value depends on the version, and on whether the stage has its own process.
    sources = [client.get_diffusion_od_config()] if any(diffusion) else []
    for config, is_diffusion in zip(state.stage_configs, diffusion, strict=False):
        if is_diffusion:
            sources += [getattr(config, part, None) for part in ("engine_args", "scheduler_config")]
    sources.append(state.args)

    def setting(name: str, default: Any = None) -> Any:
        return next((value for source in sources if (value := getattr(source, name, None)) is not None), default)

    pipeline = setting("model_class_name", "")
    outputs = {stage.final_output_type for stage in stages if stage.final_output}
    if models.of_pipeline(pipeline)[1].makes_video:
        outputs = {"video" if kind == "image" else kind for kind in outputs}
    lora_path = setting("lora_path")
    way, reason = await _lora_way(state, has_diffusion=any(diffusion))
    first_stage = None if diffusion[0] else client.vllm_config
    config = first_stage and first_stage.model_config.hf_config
    abilities = await _abilities(state, setting, outputs, config, is_diffusion=diffusion == [True])
    takes_named_adapters = getattr(first_stage, "lora_config", None) is not None
    kinds = {models.of_pipeline(pipeline)[0].name, models.of_model_type(getattr(config, "model_type", None)).name}
    kinds |= {ALL_MODELS, AUTOREGRESSIVE} if first_stage else {ALL_MODELS}
    kinds |= {WITH_NAMED_ADAPTERS} if takes_named_adapters else set()
    return EngineProfile(
        version=engine_version(),
        kind="diffusion" if diffusion == [True] else "mixed" if any(diffusion) else "autoregressive",
        main_route=_main_route(outputs, pipeline, abilities, has_diffusion=any(diffusion)),
        mixed_references=bool(setting("supports_mixed_reference_inputs")),
        takes_large_parts=is_applied(LARGE_PARTS),
        batch_size=int(setting("max_num_seqs", 1)),
        replicas=max((pool.num_replicas for pool in getattr(engine, "stage_pools", ())), default=1),
        speech_batch_items=getattr(client, "tts_batch_max_items", EngineProfile.speech_batch_items),
        lora_backend=setting("lora_backend", "peft"),
        lora_path=lora_path if isinstance(lora_path, str) else next(iter(lora_path or ()), None),
        lora_scale=float(setting("lora_scale", 1.0)),
        lora_way=way,
        lora_way_reason=reason,
        stages=len(stages),
        takes_named_adapters=takes_named_adapters,
        sampling_defaults=_sampling_defaults(state, pipeline, diffusion.index(True)) if any(diffusion) else {},
        abilities=abilities,
        missing_guards=missing_guards(kinds) if switched_on(STAGES_SWITCH) else (),
    )


def _sampling_defaults(state: Any, pipeline: str, stage: int) -> dict[str, int | float]:
    """Returns a distilled model's published settings and the deploy file's length, under --default-sampling-params."""
    given = vars(state.args)
    names = [str(given.get(name) or "") for name in ("model", "model_tag", "served_model_name")]
    with contextlib.suppress(OSError, ValueError):  # on SageMaker, only this may still hold the hub id
        names.append(str(json.loads(Path(names[0], "model_index.json").read_bytes()).get("_name_or_path")))
    paths = (given.get("lora_path") or ()) if given.get("lora_backend") == "distill" else ()
    own = json.loads(given.get("default_sampling_params") or "{}").get(str(stage), {})
    published = models.distilled_settings(pipeline, names, [paths] if isinstance(paths, str) else paths)
    lengths = (getattr(settings, "num_frames", 1) for settings in state.engine_client.default_sampling_params_list)
    frames = max((count for count in lengths if type(count) is int), default=1)
    return published | ({"num_frames": frames} if frames > 1 else {}) | _numbers_in(own)


def _numbers_in(defaults: dict[str, Any]) -> dict[str, int | float]:
    """Returns the defaults that are numbers, also if they are written as text, and warns of the others."""
    numbers = {}
    for name, value in defaults.items():
        with contextlib.suppress(ValueError):
            value = json.loads(value) if isinstance(value, str) else value
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            numbers[name] = value
        else:
            log.warning("%s in SM_VLLM_DEFAULT_SAMPLING_PARAMS is not a number, so some routes ignore it.", name)
    return numbers


async def _abilities(
    state: Any, setting: Callable[..., Any], outputs: set[str], config: Any, *, is_diffusion: bool
) -> Abilities:
    """Gathers the abilities from the model's family, the settings and the workers. `config` is the first stage's."""
    pipeline = setting("model_class_name", "")
    found: dict[str, Any] = {"max_pixels": setting("max_generated_image_size")}
    found |= models.of_model_type(getattr(config, "model_type", None)).read_config(config)
    if models.usually_takes_an_image(pipeline):
        found["image_input"] = "usual"
    kinds = {kind.removesuffix("s") for kind in outputs}
    if kinds and kinds <= {"image", "video", "audio", "text"}:
        found["outputs"] = tuple(sorted(kinds))
    chat: Any = getattr(state, "openai_serving_chat", None)
    with contextlib.suppress(AttributeError):  # these names are private, and without them no field is called ignored
        own = (chat._diffusion_serving_root_fields, chat._diffusion_root_field_aliases)
        found["chat_fields"] = tuple(sorted(chat._get_diffusion_extra_body_params().union(*own)))
    if not is_diffusion:
        family, traits = models.of_pipeline(pipeline)
        found |= {"uses_alpha": False} | (_declared(traits) if family.pipelines else {})
    elif setting("custom_pipeline_args") or setting("diffusion_load_format") == "diffusers":
        found["chooses_length"] = True
    else:
        found |= _declared(models.of_pipeline(pipeline)[1])
    if is_diffusion and switched_on(STAGES_SWITCH):
        for answer in (await ask_workers(state, ABILITIES_METHOD))[:1]:
            read = answer.get("abilities", {})
            found |= read | {"unread_fields": (*found.get("unread_fields", ()), *read.get("unread_fields", ()))}
    return Abilities(**found)


def _declared(traits: Traits) -> dict[str, Any]:
    """Returns those of a pipeline's traits that are also fields of `Abilities`."""
    shared = {name: value for name, value in vars(traits).items() if hasattr(Abilities, name) and value is not None}
    return shared | {"reads_mask": traits.max_masked_pixels is not None}


async def _lora_way(state: Any, *, has_diffusion: bool) -> tuple[LoraWay, str]:
    if not has_diffusion:
        return "engine", "the plugin is for diffusion models"
    if obstacle := fusing_obstacle(switched_on=switched_on(SWITCH)):
        return "engine", obstacle
    return await way_of_workers(state)


def _main_route(outputs: set[str], pipeline: str, abilities: Abilities, *, has_diffusion: bool) -> str | None:
    if outputs & {"video", "videos"}:
        return "/v1/videos/sync"
    if "image" in outputs and has_diffusion:  # the image routes need such a stage, and chat does not
        return "/v1/images/edits" if abilities.image_input in ("usual", "needed") else "/v1/images/generations"
    if outputs & {"text", "image"}:
        return "/v1/chat/completions"
    if "audio" in outputs:
        return "/v1/audio/generate" if models.makes_sound_effects(pipeline) else "/v1/audio/speech"
    return None
