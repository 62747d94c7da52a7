"""Prepares the masks of FLUX.2-klein, and speeds up the change from one of its renders to the next."""

import functools
import math
from typing import Any

import torch
from PIL import Image, ImageOps

from omni_sm_serve import models
from omni_sm_serve.plugin_api import CANCELLATION, STAGES_SWITCH
from omni_sm_serve.plugins.feature import Feature
from omni_sm_serve.plugins.models.inputs import white_where_edited
from omni_sm_serve.plugins.speedups import host_time

# `prepare_request` is called by the hooks of cancellation. Without it, an OpenAI mask would edit the wrong pixels.
FEATURES = (Feature("FLUX.2 masks", STAGES_SWITCH, needs=(CANCELLATION,), guards="flux2"),)


def prepare_request(request: Any, pipeline: Any) -> None:
    """Fits a masked edit's image and mask to the size of the result, without which klein fails."""
    most = models.of_pipeline(type(pipeline).__name__)[1].max_masked_pixels
    inputs = request.prompt.get("multi_modal_data") if isinstance(request.prompt, dict) else None
    if not most or not inputs or inputs.get("mask_image") is None or not isinstance(inputs.get("image"), list):
        return
    settings, image = request.sampling_params, inputs["image"][0]
    width, height = settings.width or image.width, settings.height or image.height
    multiple = pipeline.vae_scale_factor * 2
    scale = min(1, math.sqrt(most / (width * height)))
    size = settings.width, settings.height = tuple(
        max(1, int(side * scale) // multiple) * multiple for side in (width, height)
    )
    inputs["image"][0] = ImageOps.fit(image, size, Image.Resampling.LANCZOS)
    inputs["mask_image"] = ImageOps.fit(white_where_edited(inputs["mask_image"]).resize(image.size), size)


def speed_up(pipeline: Any, adapters: Any) -> None:
    """Closes the gaps in which the GPU would be idle between two renders."""
    _encode_beside_the_last_render(pipeline, adapters)
    if hasattr(pipeline, "_unpack_latents_with_ids"):
        _wait_without_the_gil(pipeline)
    host_time.claim_until_first_step(pipeline)


def _encode_beside_the_last_render(pipeline: Any, adapters: Any) -> None:
    """Encodes prompts on a CUDA stream of their own, where they need not wait for the last image's decoding."""
    encode, side = pipeline.encode_prompt, torch.cuda.Stream()
    torch.cuda.synchronize()  # the weights are in place

    @functools.wraps(encode)
    def beside(*arguments: Any, **options: Any) -> Any:
        if adapters.reach_text_encoder or options.get("prompt_embeds") is not None:  # the main stream writes those
            return encode(*arguments, **options)
        main = torch.cuda.current_stream()
        try:
            with torch.cuda.stream(side):
                tensors = encode(*arguments, **options)
        finally:
            main.wait_stream(side)
        for tensor in tensors:
            tensor.record_stream(main)
        return tensors

    pipeline.encode_prompt = beside


def _wait_without_the_gil(pipeline: Any) -> None:
    """Releases the GIL while the last steps run. The pipeline would wait with it held, and no reply could go out."""
    unpack = pipeline._unpack_latents_with_ids

    def when_denoised(*arguments: Any) -> Any:
        torch.cuda.current_stream().synchronize()
        return unpack(*arguments)

    pipeline._unpack_latents_with_ids = when_denoised
