"""Validates every request as it enters the stages, and aborts it there when its caller leaves.

An exception in an autoregressive worker ends its stage for all callers. One that is raised here ends one request, with
a 400, and before its stream has begun.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from vllm.sampling_params import SamplingParams

from omni_sm_serve import models
from omni_sm_serve.plugins.models import hook

_SEEDS = range(-(2**63), 2**63)


def check_request(generate: Callable[..., Any], client: Any, prompt: Any, *arguments: Any, **options: Any) -> Any:
    if client.engine.stage_metadata[0].stage_type != "diffusion":
        prompt = _checked(client, prompt, options.get("sampling_params_list") or ())
    return generate(client, prompt, *arguments, **options)


async def shield_abort(abort: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return await asyncio.shield(abort(*arguments, **options))


def _checked(client: Any, prompt: Any, sampling: Any) -> Any:
    for settings in sampling:
        if isinstance(settings, SamplingParams):
            check_sampling(settings)
    model = client.model_config
    family = models.of_model_type(model.hf_config.model_type)
    if isinstance(prompt, Mapping):
        _check_length(len(prompt.get("prompt_token_ids") or ()), family.min_output_tokens, model.max_model_len)
    check_prompt = hook(family.name, "check_prompt")
    return check_prompt(prompt, sampling, model.hf_config) if check_prompt else prompt


def check_sampling(settings: Any) -> None:
    """Raises if the stage could not decode the sampling parameters. Speech routes copy `extra_params` unchecked."""
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(_callers_part(settings)), type=SamplingParams)
    except Exception as error:  # vLLM's own checks raise several kinds
        raise ValueError(f"The sampling parameters cannot be used: {error}") from None
    seed = (settings.extra_args or {}).get("tts_local_seed")
    if seed is not None and not (isinstance(seed, int) and seed in _SEEDS):
        raise ValueError("tts_local_seed must be an integer of at most 64 bits.")


def _callers_part(settings: Any) -> dict[str, Any]:
    return {
        name: getattr(settings, name) for name in ("temperature", "top_p", "top_k", "seed", "min_tokens", "max_tokens")
    }


def _check_length(tokens: int, min_output: int, most: int) -> None:
    if tokens + min_output > most:
        raise ValueError(f"The input takes {tokens:,} tokens, and the model has {most:,} for input and output.")
