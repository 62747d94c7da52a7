"""FLUX.2-klein's masks. It reads only their brightness, and fails unless the image has the size of the result."""

import functools
import math
import threading
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from omni_sm_serve.abilities import MASKED_PIXELS

_WHITE = 250


def prepare(request: Any, multiple: int) -> None:
    inputs = request.prompt.get("multi_modal_data") if isinstance(request.prompt, dict) else None
    if not inputs or inputs.get("mask_image") is None or not isinstance(inputs.get("image"), list):
        return
    settings, image = request.sampling_params, inputs["image"][0]
    width, height = settings.width or image.width, settings.height or image.height
    scale = min(1, math.sqrt(MASKED_PIXELS / (width * height)))
    size = settings.width, settings.height = tuple(
        max(1, int(side * scale) // multiple) * multiple for side in (width, height)
    )
    inputs["image"][0] = image.resize(size, Image.Resampling.LANCZOS)
    inputs["mask_image"] = _white_where_edited(inputs["mask_image"]).resize(size)  # the pipeline would crop it


def _white_where_edited(mask: Any) -> Any:
    """OpenAI's masks are transparent there. A canvas gives white strokes on transparent black instead."""
    if "A" not in mask.getbands() or (shows := np.asarray(mask.getchannel("A")) >= 128).all():
        return mask.convert("L")
    is_white = np.asarray(mask.convert("L")) >= _WHITE
    has_strokes = shows.any() and is_white[shows].all() and not is_white.all()
    return mask.getchannel("A") if has_strokes else ImageOps.invert(mask.getchannel("A"))


_LONGEST_WAIT_SECONDS = 0.25
_host_is_free = threading.Event()
_host_is_free.set()


def let_the_next_render_start() -> None:
    """Writing a reply holds the GIL for 50 ms. That is free while the GPU has a step to run, and not before."""
    _host_is_free.wait(_LONGEST_WAIT_SECONDS)


def attach(pipeline: Any, adapters: Any) -> None:
    if type(pipeline).__name__ == "Flux2KleinPipeline":
        _encode_beside_the_last_render(pipeline, adapters)
        _wait_without_the_gil(pipeline)
        _claim_the_host_until_the_first_step(pipeline)


def _claim_the_host_until_the_first_step(pipeline: Any) -> None:
    render = pipeline.forward

    @functools.wraps(render)
    def claiming(*arguments: Any, **options: Any) -> Any:
        _host_is_free.clear()
        try:
            return render(*arguments, **options)
        finally:
            _host_is_free.set()

    pipeline.forward = claiming
    pipeline.transformer.register_forward_hook(lambda *_: _host_is_free.set())


def _encode_beside_the_last_render(pipeline: Any, adapters: Any) -> None:
    """Encoding a prompt is bound by the host. On the one stream, it would first wait for the last image's decoding."""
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
    """It takes a size from a tensor, which waits for the last steps with the GIL held. No reply goes out meanwhile."""
    unpack = pipeline._unpack_latents_with_ids

    def when_denoised(*arguments: Any) -> Any:
        torch.cuda.current_stream().synchronize()
        return unpack(*arguments)

    pipeline._unpack_latents_with_ids = when_denoised
