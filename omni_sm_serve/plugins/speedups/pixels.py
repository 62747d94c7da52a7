"""Converts a decoded image to bytes on the GPU. Done on the engine's event loop, that would slow the next render."""

import functools
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor
from torch import Tensor

from omni_sm_serve.plugins.speedups import host_time, png


def attach(pipeline: Any) -> None:
    """Makes the pipeline return bytes. Its images must go through a default VaeImageProcessor in this process."""
    _patch_processor()
    render = pipeline.forward

    @functools.wraps(render)
    def ending_in_bytes(*arguments: Any, **options: Any) -> Any:
        result = render(*arguments, **options)
        outputs = result if isinstance(result, list) else [result]
        for output in outputs:
            if _is_rgb(output.output):
                output.output = _as_bytes(output.output)
                # The engine fetches a batch one by one, and the later ones would queue behind the next render.
                if len(outputs) > 1:
                    output.output = output.output.cpu()
        return result

    pipeline.forward = ending_in_bytes


def _is_rgb(output: object) -> bool:
    return isinstance(output, Tensor) and output.ndim == 4 and output.shape[1] == 3


def _as_bytes(images: Tensor) -> Tensor:
    """Converts images to 8-bit RGB, with each step in diffusers' precision so that the pixels are the same."""
    unit = VaeImageProcessor.denormalize(images).float()
    return (unit * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()


@functools.cache
def _patch_processor() -> None:
    postprocess = VaeImageProcessor.postprocess

    @functools.wraps(postprocess)
    def taking_bytes(processor: Any, image: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(image, Tensor) and image.dtype == torch.uint8:
            fetched = image.cpu().numpy()
            host_time.let_the_next_render_start()
            return [png.image_of(pixels) for pixels in fetched]
        return postprocess(processor, image, *arguments, **options)

    VaeImageProcessor.postprocess = taking_bytes
