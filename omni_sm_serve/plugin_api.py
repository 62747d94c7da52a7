"""Defines what the gateway, `doctor` and the plugins agree on: when a plugin can work, and how to call the workers."""

from collections.abc import Callable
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
TESTED_VERSIONS = ("0.28.0", "0.30.0")
# The methods that the plugin gives each diffusion worker.
WAY_METHOD = "omni_sm_lora_way"
PLACE_METHOD = "omni_sm_place_adapter"
ABILITIES_METHOD = "omni_sm_abilities"
# The engine's API key covers /v1, and the gateway closes /v1/omni to callers.
PLACE_PATH = "/v1/omni/sm-serve/place-adapter"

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


def plugin_obstacle(*, switched_on: bool, version: str | None) -> str | None:
    if not switched_on:
        return f"{SWITCH} is not true for the engine"
    return version_obstacle(version)


def version_obstacle(version: str | None) -> str | None:
    if (version or "").partition("+")[0] not in TESTED_VERSIONS:
        return f"the plugin has been tested with vLLM-Omni {' and '.join(TESTED_VERSIONS)}, and this is {version}"
    return None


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
