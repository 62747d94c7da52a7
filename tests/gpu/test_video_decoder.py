"""The fused video decoder at full size. Needs only PyTorch, diffusers and a GPU."""

import copy

import diffusers
import torch

from omni_sm_serve.plugins.speedups import video_decoder
from omni_sm_serve.plugins.speedups.norm_kernel import norm_silu_with_triton


@torch.inference_mode()
def test_it_is_as_close_to_float32_as_the_plain_decoder_is():
    torch.manual_seed(0)
    plain = diffusers.AutoencoderKLWan().to("cuda", torch.bfloat16)
    latents = torch.randn(1, 16, 4, 24, 40, device="cuda").bfloat16()
    exact = copy.deepcopy(plain).float().decode(latents.float()).sample
    video_decoder.speed_up(fused := copy.deepcopy(plain), norm_silu_with_triton)
    with torch.autocast("cuda", torch.bfloat16):
        ours, theirs = ((vae.decode(latents).sample - exact).square().mean().sqrt() for vae in (fused, plain))
    assert ours < 1.1 * theirs < exact.std() / 10
