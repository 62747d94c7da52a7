"""What the gateway knows about the engine, which registers every route for every model and does not say."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

from omni_sm_serve.abilities import Abilities, of_pipeline
from omni_sm_serve.plugin_api import (
    ABILITIES_METHOD,
    STAGES_SWITCH,
    SWITCH,
    LoraWay,
    ask_workers,
    plugin_obstacle,
    version_obstacle,
    way_of_workers,
)
from omni_sm_serve.settings import switched_on

PROFILE_PATH = "/omni-sm-serve/profile"


@dataclass(frozen=True)
class EngineProfile:
    """The defaults are the cautious ones, for an engine that reports nothing."""

    version: str | None = None
    # "diffusion" is exactly one stage, a diffusion one; "mixed" has stages of both kinds.
    kind: Literal["diffusion", "autoregressive", "mixed", "unknown"] = "unknown"
    main_route: str | None = None
    needs_image: bool = False
    mixed_references: bool = False
    batch_size: int = 1
    replicas: int = 1
    lora_backend: str | None = None
    lora_path: str | None = None
    lora_scale: float = 1.0
    lora_way: LoraWay = "engine"
    # Why that is not "fused".
    lora_way_reason: str = "the engine does not report the plugin"
    stages: int = 1
    # Whether the first stage, if it is autoregressive, runs with LoRA.
    takes_named_adapters: bool = True
    # Of Qwen3-TTS: "custom_voice", "voice_design" or "base".
    speech_variant: str | None = None
    abilities: Abilities = field(default_factory=Abilities)


@dataclass
class EngineFacts:
    """Read all over the gateway, and written only by its `FactKeeper`."""

    profile: EngineProfile = field(default_factory=EngineProfile)
    # The base model's names in the engine's /v1/models.
    base_names: list[str] = field(default_factory=list)
    # The adapters that an autoregressive stage knows by name.
    loaded_adapters: frozenset[str] = frozenset()
    # The engine's OpenAPI document, and from it the fields of each path's body.
    schema: dict[str, Any] = field(default_factory=dict)
    field_names: dict[str, frozenset[str]] = field(default_factory=dict)


def engine_version() -> str | None:
    """The version of vLLM-Omni in this environment."""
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
    needs_image = bool(re.search("Edit|Kontext|Layered|ImageToVideo|I2V", pipeline))
    outputs = {stage.final_output_type for stage in stages if stage.final_output}
    lora_path = setting("lora_path")
    way, reason = await _lora_way(state, has_diffusion=any(diffusion))
    first_stage = None if diffusion[0] else client.vllm_config
    return EngineProfile(
        version=engine_version(),
        kind="diffusion" if diffusion == [True] else "mixed" if any(diffusion) else "autoregressive",
        main_route=_main_route(outputs, pipeline, needs_image),
        needs_image=needs_image,
        mixed_references=bool(setting("supports_mixed_reference_inputs")),
        batch_size=int(setting("max_num_seqs", 1)),
        replicas=max((pool.num_replicas for pool in getattr(engine, "stage_pools", ())), default=1),
        lora_backend=setting("lora_backend", "peft"),
        lora_path=lora_path if isinstance(lora_path, str) else next(iter(lora_path or ()), None),
        lora_scale=float(setting("lora_scale", 1.0)),
        lora_way=way,
        lora_way_reason=reason,
        stages=len(stages),
        takes_named_adapters=getattr(first_stage, "lora_config", None) is not None,
        speech_variant=first_stage and getattr(first_stage.model_config.hf_config, "tts_model_type", None),
        abilities=await _abilities(state, setting, outputs, is_diffusion=diffusion == [True]),
    )


async def _abilities(state: Any, setting: Callable[..., Any], outputs: set[str], *, is_diffusion: bool) -> Abilities:
    found: dict[str, Any] = {"max_pixels": setting("max_generated_image_size")}
    kinds = {kind.removesuffix("s") for kind in outputs}
    if kinds and kinds <= {"image", "video", "audio", "text"}:
        found["outputs"] = tuple(sorted(kinds))
    if version_obstacle(engine_version()):
        return Abilities(**found)
    if chat := getattr(state, "openai_serving_chat", None):
        own = (chat._diffusion_serving_root_fields, chat._diffusion_root_field_aliases)
        found["chat_fields"] = tuple(sorted(chat._get_diffusion_extra_body_params().union(*own)))
    if not is_diffusion:
        found["uses_alpha"] = False
    elif setting("custom_pipeline_args") or setting("diffusion_load_format") == "diffusers":
        found["chooses_length"] = True
    else:
        found |= of_pipeline(setting("model_class_name", ""))
    if is_diffusion and switched_on(STAGES_SWITCH):
        for answer in (await ask_workers(state, ABILITIES_METHOD))[:1]:
            found |= answer.get("abilities", {})
    if any(getattr(own, "num_frames", 1) != 1 for own in state.engine_client.default_sampling_params_list):
        found["chooses_length"] = True  # the deploy file does
    return Abilities(**found)


async def _lora_way(state: Any, *, has_diffusion: bool) -> tuple[LoraWay, str]:
    if not has_diffusion:
        return "engine", "the plugin is for diffusion models"
    if obstacle := plugin_obstacle(switched_on=switched_on(SWITCH), version=engine_version()):
        return "engine", obstacle
    return await way_of_workers(state)


def _main_route(outputs: set[str], pipeline: str, needs_image: bool) -> str | None:
    if outputs & {"video", "videos"}:
        return "/v1/videos/sync"
    if "image" in outputs:
        return "/v1/images/edits" if needs_image else "/v1/images/generations"
    if "text" in outputs:
        return "/v1/chat/completions"
    if "audio" in outputs:
        return "/v1/audio/generate" if re.search("Audio|Sound", pipeline) else "/v1/audio/speech"
    return None
