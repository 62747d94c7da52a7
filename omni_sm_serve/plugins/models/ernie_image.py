"""Seeds ERNIE-Image's prompt enhancer, and hands its pipeline the negative prompt, which it does not read itself."""

from typing import Any

import torch


def prepare_request(request: Any, pipeline: Any) -> dict[str, Any]:
    if (seed := request.sampling_params.seed) is not None:
        torch.manual_seed(seed)  # the enhancer samples from the global generator
    negative = request.prompt.get("negative_prompt") if isinstance(request.prompt, dict) else None
    return {"negative_prompt": negative} if negative else {}
