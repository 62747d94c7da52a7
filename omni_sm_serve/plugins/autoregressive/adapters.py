"""Enables LoRA only in the stages whose model supports it, and refuses an adapter that would load only in part."""

import functools
import itertools
from typing import Any

import msgspec
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.models.interfaces import supports_lora
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin
from vllm_omni.engine.arg_utils import OmniEngineArgs
from vllm_omni.entrypoints.async_omni import AsyncOmni

from omni_sm_serve.logs import log


def patch() -> None:
    create_engine_config, add_in_worker = OmniEngineArgs.create_engine_config, LoRAModelRunnerMixin.add_lora

    @functools.wraps(create_engine_config)
    def only_where_supported(arguments: Any, *more: Any, **options: Any) -> Any:
        """Switches LoRA off in a stage that cannot start with it. The engine gives --enable-lora to every stage."""
        config = create_engine_config(arguments, *more, **options)
        if config.lora_config and not supports_lora(model := get_model_cls(config.model_config)):
            log.info("Stage %s runs without LoRA: %s takes no adapters.", arguments.stage_id, model.__name__)
            config.lora_config = None
        return config

    @functools.wraps(add_in_worker)
    def whole_or_not_at_all(runner: Any, request: Any) -> Any:
        if isinstance(request, list):  # as the engine's RPC delivers it
            request = msgspec.convert(request, LoRARequest)
        _check_layers(runner.lora_manager, request)
        return add_in_worker(runner, request)

    OmniEngineArgs.create_engine_config = only_where_supported
    LoRAModelRunnerMixin.add_lora = whole_or_not_at_all
    AsyncOmni.add_lora = functools.wraps(AsyncOmni.add_lora)(_add_or_raise)


async def _add_or_raise(client: Any, request: Any) -> bool:
    """Raises if the stage refuses the adapter. The engine would report success, and the stage die at its first use."""
    for answer in await client.collective_rpc("add_lora", args=(request,), stage_ids=[0]):
        if isinstance(answer, dict):
            raise ValueError(str(answer.get("error")).removeprefix("Call to collective_rpc method failed: "))
    return True


def _check_layers(manager: Any, request: Any) -> None:
    """Raises if the adapter names a layer that the model lacks. vLLM would skip that layer in silence."""
    adapter, model = manager._load_adapter(request), manager._adapter_manager
    layers = {*model.modules, *itertools.chain(*model.packed_modules.values())}
    if unknown := sorted(adapter.loras.keys() - layers):
        raise ValueError(f"the model has no layer {unknown[0]} that takes an adapter")
