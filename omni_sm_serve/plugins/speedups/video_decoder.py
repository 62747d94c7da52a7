"""Runs Wan's VAE with the channels last and fewer passes over its tensors, which hold several frames at full size.

cuDNN's convolutions want that layout, and would otherwise convert each input and output.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor
from torch.nn import functional

from omni_sm_serve.logs import log

# Writes silu(norm(x) * gamma) into `out`. Both have a row for each position, and a column for each channel.
NormSilu = Callable[[Tensor, Tensor, float, Tensor], object]
_HISTORY = 2


def attach(worker: Any) -> str | None:
    if hasattr(worker.od_config, "vae_fast_path"):
        return "this engine has a fast path of its own (--vae-fast-path)"
    speed_up(worker.model_runner.pipeline.vae, _fastest_norm(worker.device))
    return None


def speed_up(vae: Any, norm_silu: NormSilu) -> None:
    for module in vae.modules():
        if isinstance(module, wan.WanCausalConv3d):
            module.to(memory_format=torch.channels_last_3d)
            module.forward = functools.partial(_convolve_causally, module)
        elif isinstance(module, torch.nn.Conv2d):
            module.to(memory_format=torch.channels_last)
        elif isinstance(module, wan.WanResidualBlock):
            module.forward = functools.partial(_residual_block, module, norm_silu)
        elif isinstance(module, wan.WanUpsample):
            module.forward = functools.partial(_upsample, module)
    decoder = vae.decoder
    decoder.norm_out.forward = functools.partial(_activated, decoder.norm_out, norm_silu, history=0)
    decoder.nonlinearity = torch.nn.Identity()


def _residual_block(
    block: Any, norm_silu: NormSilu, x: Tensor, feat_cache: list[Any] | None = None, feat_idx: Any = None
) -> Tensor:
    """Does the work of diffusers' block. Each convolution's input is written once, behind the frames before it."""
    x = x.contiguous(memory_format=torch.channels_last_3d)
    shortcut = block.conv_shortcut(x)
    for norm, conv in ((block.norm1, block.conv1), (block.norm2, block.conv2)):
        frames = _activated(norm, norm_silu, x, history=_HISTORY)
        earlier = feat_cache[feat_idx[0]] if feat_cache is not None else None
        frames[:, :, :_HISTORY] = 0 if earlier is None else earlier
        if feat_cache is not None:
            feat_cache[feat_idx[0]] = frames[:, :, -_HISTORY:].clone()
            feat_idx[0] += 1
        x = _convolve(conv, frames)
    return x.add_(shortcut)


def _activated(norm: Any, norm_silu: NormSilu, x: Tensor, *, history: int) -> Tensor:
    """Returns silu(norm(x)), after `history` frames that are left to be filled."""
    batch, channels, frames, height, width = x.shape
    out = x.new_empty(batch, history + frames, height, width, channels)
    for own, rows in zip(out, x.permute(0, 2, 3, 4, 1).contiguous(), strict=True):
        epsilon = getattr(norm, "epsilon", 1e-12)
        norm_silu(rows.view(-1, channels), norm.gamma.view(-1), epsilon, own[history:].view(-1, channels))
    return out.permute(0, 4, 1, 2, 3)


def _convolve_causally(conv: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    parts = [x] if cache_x is None or not conv._padding[4] else [cache_x, x]
    if missing := conv._padding[4] - sum(part.shape[2] for part in parts[:-1]):
        parts.insert(0, torch.zeros_like(x[:, :, :1]).expand(-1, -1, missing, -1, -1))
    if len(parts) > 1:
        x = torch.cat([part.permute(0, 2, 3, 4, 1) for part in parts], 1).permute(0, 4, 1, 2, 3)
    return _convolve(conv, x)


def _convolve(conv: Any, frames: Tensor) -> Tensor:
    """Lets the convolution pad the height and the width itself, which saves a copy of its input."""
    width, _, height, *_ = conv._padding
    return functional.conv3d(frames, conv.weight, conv.bias, conv.stride, (0, height, width))


def _upsample(upsample: Any, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # repeating values needs no float32
        x = x.contiguous(memory_format=torch.channels_last)
        return functional.interpolate(x, scale_factor=upsample.scale_factor, mode=upsample.mode)


def norm_silu_with_torch(rows: Tensor, gamma: Tensor, epsilon: float, out: Tensor) -> None:
    out.copy_(functional.silu(functional.normalize(rows.float(), eps=epsilon) * len(gamma) ** 0.5 * gamma))


def _fastest_norm(device: torch.device) -> NormSilu:
    if device.type != "cuda":
        return norm_silu_with_torch
    rows, gamma = torch.linspace(-1, 2, 64 * 96, device=device).view(64, 96), torch.linspace(0, 2, 96, device=device)
    expected, found = torch.empty_like(rows), torch.empty_like(rows)
    norm_silu_with_torch(rows, gamma, 1e-6, expected)
    try:
        from omni_sm_serve.plugins.speedups.norm_kernel import norm_silu_with_triton

        norm_silu_with_triton(rows, gamma, 1e-6, found)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    except Exception as error:  # Triton needs a C compiler, and a GPU that it knows
        log.warning("The video decoder uses PyTorch's slower norm, as its kernel failed (%.200r).", error)
        return norm_silu_with_torch
    return norm_silu_with_triton
