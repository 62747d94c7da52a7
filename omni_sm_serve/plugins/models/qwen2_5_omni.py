"""Keeps Qwen2.5-Omni's talker alive. It edits the prompt's ids, which vLLM keeps only for a request with a penalty."""

from collections.abc import Sequence
from typing import Any

_LEAST_PENALTY = 1.000001


def check_prompt(prompt: Any, sampling: Sequence[Any], config: Any) -> Any:
    if len(sampling) > 1 and sampling[1].repetition_penalty == 1:
        sampling[1].repetition_penalty = _LEAST_PENALTY
    return prompt
