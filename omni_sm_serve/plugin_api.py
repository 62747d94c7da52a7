"""Defines what the gateway, `doctor` and the plugins agree on: when a plugin can work, and how to call the workers."""

import re
from collections.abc import Callable, Container, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

# How a diffusion model gets its adapters. From the most capable to the least:
#   fused    the plugin reads them, and adds them into the weights
#   layers   the plugin reads them, and the engine's LoRA layers apply them
#   engine   the engine does both
LoraWay = Literal["fused", "layers", "engine"]
WAYS: tuple[LoraWay, ...] = ("fused", "layers", "engine")

SWITCH = "OMNI_SM_FUSE_LORA"
GRAPHS_SWITCH = "OMNI_SM_CUDA_GRAPHS"
STAGES_SWITCH = "OMNI_SM_GUARD_STAGES"
STALL_SETTING = "OMNI_SM_STALL_TIMEOUT"
JOB_SETTING = "OMNI_SM_JOB_TIMEOUT"
CPU_SWITCH = "OMNI_SM_CPU"
MISSING_GUARDS_SETTING = "OMNI_SM_ALLOW_MISSING_GUARDS"
# The name of our entry points, which VLLM_PLUGINS must list if it is set.
PLUGIN_NAME = "omni_sm_serve"
# The features that other code refers to. `plugins/patching.py` lists all.
FUSING = "fused adapters"
CANCELLATION = "cancellation"
REQUEST_CHECKS = "request checks"
LARGE_PARTS = "large form parts"
# The kinds of model that a guard can be for, besides a family.
ALL_MODELS = "all models"
AUTOREGRESSIVE = "autoregressive models"
WITH_NAMED_ADAPTERS = "autoregressive models with adapters"
# This path stands for an adapter that the workers make up, with which the warm-up proves that fusing works.
PROBE_ADAPTER = "/omni-sm-serve/probe"
FUSING_FAILED = f"Fused adapters failed their proof, so this model and engine need {SWITCH}=false."
# The methods that the plugin gives each diffusion worker.
WAY_METHOD = "omni_sm_lora_way"
PLACE_METHOD = "omni_sm_place_adapter"
ABILITIES_METHOD = "omni_sm_abilities"
# The key in a video's `extra_params` that says what each of its `input_references` is.
INPUT_ROLES = "omni_sm_input_roles"
# The engine's API key covers /v1, and the gateway closes /v1/omni to callers.
PLACE_PATH = "/v1/omni/sm-serve/place-adapter"
# This gives the engine our id of a request. X-Request-Id would not do: vLLM shows that one to callers, as a reply's id.
ID_HEADER = b"x-omni-sm-id"
# In the engine's API process, this holds our id of the request that is being handled.
request_id: ContextVar[str] = ContextVar("request_id", default="")

_NOT_IN_PLACE = {
    "quantised": ("quantization", "quantization_config", "diffusion_quantization_config"),
    "offloaded": (
        "diffusion_offload_config",
        "enable_cpu_offload",
        "enable_layerwise_offload",
        "enable_distributed_layerwise_offload",
    ),
    "sharded by HSDP": ("use_hsdp",),
}


@dataclass(frozen=True)
class FeatureStatus:
    """Says whether one feature of the plugins fits the engine."""

    name: str
    switch: str
    # Set for a guard: the family or the kind of model that must not start without it.
    guards: str | None = None
    # Why it cannot be applied, if so.
    obstacle: str | None = None
    # False where the engine has mended the fault itself.
    is_needed: bool = True


# The features that are switched on in this process, by name. `plugins.patching` fills it.
statuses: dict[str, FeatureStatus] = {}
_NOT_LOADED = f"the engine has not loaded the plugin (VLLM_PLUGINS must list {PLUGIN_NAME}, if it is set)"


def plain_id(text: str) -> str:
    """Returns a caller's id in characters that are safe in a header, a log's format and a file's name."""
    return re.sub(r"[^A-Za-z0-9_-]", "-", text[:64])


def is_applied(feature: str) -> bool:
    return feature in statuses and not statuses[feature].obstacle


def fusing_obstacle(*, switched_on: bool, found: Mapping[str, FeatureStatus] = statuses) -> str | None:
    if not switched_on:
        return f"{SWITCH} is not true for the engine"
    return found[FUSING].obstacle if FUSING in found else _NOT_LOADED


def missing_guards(kinds: Container[str]) -> tuple[str, ...]:
    """Returns a sentence for each guard that is not in place, although a model of one of these kinds needs it."""
    if not statuses:
        return (f"All guards are off, because {_NOT_LOADED}.",)
    return tuple(
        f"The guard {status.name!r} is off, because {status.obstacle}."
        for status in statuses.values()
        if status.obstacle and status.guards in kinds
    )


def weights_obstacle(option: Callable[[str], object]) -> str | None:
    """Returns why the weights cannot be changed in place, if so. `option` reads an engine setting by name."""
    for state, names in _NOT_IN_PLACE.items():
        if any(map(option, names)):
            return f"the weights are {state}"
    return None


def describe(way: LoraWay, reason: str) -> str:
    if way == "fused":
        return "Adapters are fused into the weights."
    if way == "layers":
        return f"Adapters are read by the plugin and run in the engine's LoRA layers, because {reason}."
    return f"Adapters are left to the engine's own loader and LoRA layers, because {reason}."


def distilled_refusal(reason: str, consequence: str) -> str:
    return (
        f"SM_VLLM_LORA_BACKEND=distill cannot be used. The plugin cannot fuse it because {reason}, and {consequence}."
    )


async def ask_workers(state: Any, method: str, *arguments: object) -> list[Any]:
    """Calls the method on every replica of every diffusion stage, and returns their answers.

    It works only in the engine's process. A failure is a dict with "error".
    """
    client = state.engine_client
    stages = [index for index, stage in enumerate(client.engine.stage_metadata) if stage.stage_type == "diffusion"]
    replies = await client.collective_rpc(method, args=arguments, stage_ids=stages)
    return [answer for reply in replies for answer in (reply if isinstance(reply, list) else [reply])]


@dataclass(frozen=True)
class Verdict:
    """Holds the result of loading an adapter in the workers. Both fields are None if it fits."""

    # What is wrong with the adapter.
    fault: str | None = None
    # What went wrong in the engine.
    error: str | None = None


async def place_in_workers(state: Any, path: str, adapter_id: int) -> Verdict:
    """Has every worker load the adapter without using it, and returns the first failure."""
    for answer in await ask_workers(state, PLACE_METHOD, path, adapter_id):
        if answer != {"fault": None}:
            return Verdict(answer.get("fault"), answer.get("error", "it gave no verdict"))
    return Verdict()


async def way_of_workers(state: Any) -> tuple[LoraWay, str]:
    """Returns the least capable of the workers' ways to apply adapters, and its reason."""
    answers = await ask_workers(state, WAY_METHOD)
    if not answers or not all("way" in answer for answer in answers):
        return "engine", "a worker has not loaded the plugin (see VLLM_PLUGINS, and the settings of headless stages)"
    plainest = max(answers, key=lambda answer: WAYS.index(answer["way"]))
    return plainest["way"], plainest["reason"]
