"""Enables LoRA only in the stages whose model supports it, and refuses an adapter that would load only in part."""

import itertools
from collections.abc import Callable
from typing import Any

import msgspec
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.models.interfaces import supports_lora

from omni_sm_serve.logs import log


def enable_only_where_supported(create: Callable[..., Any], arguments: Any, *more: Any, **options: Any) -> Any:
    config = create(arguments, *more, **options)
    if config.lora_config and not supports_lora(model := get_model_cls(config.model_config)):
        log.info("Stage %s runs without LoRA: %s takes no adapters.", arguments.stage_id, model.__name__)
        config.lora_config = None
    return config


def add_whole(add: Callable[..., Any], runner: Any, lora_request: Any) -> Any:
    if isinstance(lora_request, list):  # as the engine's RPC delivers it
        lora_request = msgspec.convert(lora_request, LoRARequest)
    _check_layers(runner.lora_manager, lora_request)
    return add(runner, lora_request)


async def add_or_raise(_: Callable[..., Any], client: Any, lora_request: Any) -> bool:
    for answer in await client.collective_rpc("add_lora", args=(lora_request,), stage_ids=[0]):
        if isinstance(answer, dict):
            raise ValueError(str(answer.get("error")).removeprefix("Call to collective_rpc method failed: "))
    return True


def _check_layers(manager: Any, request: Any) -> None:
    """Raises if the adapter names a layer that the model lacks."""
    adapter, model = manager._load_adapter(request), manager._adapter_manager
    layers = {*model.modules, *itertools.chain(*model.packed_modules.values())}
    if unknown := sorted(adapter.loras.keys() - layers):
        raise ValueError(f"the model has no layer {unknown[0]} that takes an adapter")
