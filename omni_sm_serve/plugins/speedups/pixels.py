"""Converts a decoded image or video to bytes on the GPU. On the engine's event loop, that slows the next render."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.video_processor import VideoProcessor
from torch import Tensor

from omni_sm_serve.plugins.speedups import host_time, png

# The ids of the requests that end in an MP4. The image routes would take a video's bytes for values over 1.
_VIDEO_ROUTES = ("video_sync", "video_gen_")


def for_images(worker: Any) -> str | None:
    """Makes the pipeline return bytes. Its images must go through a default VaeImageProcessor."""
    if worker.od_config.output_type != "pil":
        return "--output-type is set"
    return _attach(worker, 4, lambda request: True)


def for_videos(worker: Any) -> str | None:
    """Makes the pipeline return bytes. Its videos must go through a default VideoProcessor."""
    return _attach(worker, 5, _needs_only_bytes)


def _needs_only_bytes(request: Any) -> bool:
    settings = request.sampling_params
    is_plain = settings.output_type in (None, "np") and not settings.enable_frame_interpolation
    return bool(is_plain and request.request_id.startswith(_VIDEO_ROUTES))


def _attach(worker: Any, dimensions: int, suits: Callable[[Any], bool]) -> str | None:
    if worker.od_config.distributed_executor_backend not in (None, "uni"):
        return "the worker has a process of its own"
    _patch_processors()
    pipeline = worker.model_runner.pipeline
    render = pipeline.forward

    @functools.wraps(render)
    def ending_in_bytes(batch: Any, *arguments: Any, **options: Any) -> Any:
        result = render(batch, *arguments, **options)
        outputs = result if isinstance(result, list) else [result]
        for output in outputs if all(map(suits, batch.requests)) else ():
            decoded = output.output
            if isinstance(decoded, Tensor) and decoded.ndim == dimensions and decoded.shape[1] == 3:
                # The engine fetches a batch one by one, and the later ones would queue behind the next render.
                output.output = _as_bytes(decoded).cpu() if len(outputs) > 1 else _as_bytes(decoded)
        return result

    pipeline.forward = ending_in_bytes
    return None


def _as_bytes(decoded: Tensor) -> Tensor:
    """Converts to 8-bit RGB, with each step in diffusers' precision so that the pixels are the same."""
    if decoded.ndim == 5:  # frame by frame, as a whole video in float32 takes gigabytes
        return torch.stack([_quantised(frame) for frame in decoded.unbind(2)], 1)
    return _quantised(decoded).permute(0, 2, 3, 1).contiguous()


def _quantised(images: Tensor) -> Tensor:
    return (VaeImageProcessor.denormalize(images).float() * 255).round().to(torch.uint8)


@functools.cache
def _patch_processors() -> None:
    finish_images, finish_video = VaeImageProcessor.postprocess, VideoProcessor.postprocess_video

    @functools.wraps(finish_images)
    def taking_images(processor: Any, image: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(image, Tensor) and image.dtype == torch.uint8:
            fetched = image.cpu().numpy()
            host_time.let_the_next_render_start()
            return [png.image_of(pixels) for pixels in fetched]
        return finish_images(processor, image, *arguments, **options)

    @functools.wraps(finish_video)
    def taking_video(processor: Any, video: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(video, Tensor) and video.dtype == torch.uint8:
            return video.cpu().permute(0, 1, 3, 4, 2).numpy()  # each colour stays a plane, as the encoder wants
        return finish_video(processor, video, *arguments, **options)

    VaeImageProcessor.postprocess, VideoProcessor.postprocess_video = taking_images, taking_video
