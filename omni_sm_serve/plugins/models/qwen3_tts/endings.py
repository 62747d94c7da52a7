"""Decides what becomes of speech that a limit has cut: an error, unless the limit is the caller's own."""

from collections.abc import Callable, Mapping
from typing import Any

from vllm_omni.entrypoints.openai.tts_adapters import qwen3_tts

_CALLERS_LIMIT = "_omni_sm_callers_limit"
# The stage's count of tokens may lack the last step's.
_SLACK = 1


def note_callers_limit(
    apply: Callable[..., Any], adapter: Any, sampling: Any, request: Any, prompt: Any = None, *more: Any, **options: Any
) -> Any:
    if request.max_new_tokens is not None and isinstance(prompt, dict) and "additional_information" in prompt:
        prompt["additional_information"][_CALLERS_LIMIT] = [True]
    return apply(adapter, sampling, request, prompt, *more, **options)


def check_ending(validate: Callable[..., None], adapter: Any, given: Mapping[str, Any], **ending: Any) -> None:
    if ending["stage0_finish_reason"] != "length":
        validate(adapter, given, **ending)
        return
    tokens, (limit,) = ending["output_tokens"], given.get(qwen3_tts.QWEN3_TTS_EFFECTIVE_MAX_TOKENS_KEY, [0])
    if tokens + _SLACK < limit:
        cause = "the text and its speech had filled the model's length"
    elif _CALLERS_LIMIT in given:
        return
    else:
        cause = f"its limit of {limit or tokens:,} tokens (the engine's budget, or max_tokens in a deploy file)"
    raise qwen3_tts.Qwen3TTSCodecLimitError(
        f"Qwen3-TTS did not emit codec EOS before {cause}, so the speech would be cut. Send a shorter text."
    )
