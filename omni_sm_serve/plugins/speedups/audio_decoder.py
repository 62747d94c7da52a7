"""Decodes only as much of Stable Audio's latents as the request keeps. The pipeline always decodes all 47 s."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from omni_sm_serve.plugins.speedups import renders


def attach(worker: Any) -> None:
    vae, decode = worker.model_runner.pipeline.vae, worker.model_runner.pipeline.vae.decode
    reach = _reach_of(vae.decoder)
    frames: int | None = None

    @contextlib.contextmanager
    def render(batch: Any) -> Iterator[None]:
        nonlocal frames
        end = batch.sampling_params.extra_args.get("audio_end_in_s")
        is_known = isinstance(end, int | float) and 0 < end < math.inf
        frames = math.ceil(end * vae.config.sampling_rate / vae.hop_length) + reach if is_known else None
        yield

    def decode_the_start(latents: Tensor) -> Any:
        return decode(latents[..., :frames])

    vae.decode = decode_the_start
    renders.around(worker.model_runner.pipeline, render)


def _reach_of(decoder: Any) -> int:
    """Returns how many later latent frames a sample can depend on, from the decoder's convolutions in their order."""
    frames, upsampled = 0.0, 1
    for layer in decoder.modules():
        if isinstance(layer, torch.nn.ConvTranspose1d):
            upsampled *= layer.stride[0]
            frames += layer.kernel_size[0] / upsampled
        elif isinstance(layer, torch.nn.Conv1d):
            frames += layer.dilation[0] * (layer.kernel_size[0] // 2) / upsampled
    return math.ceil(frames)
