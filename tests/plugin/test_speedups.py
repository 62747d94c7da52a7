"""Each speed-up other than graphs, against the engine's own result."""

import base64
import copy
import io
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from vllm_omni.diffusion.registry import get_diffusion_post_process_func

from omni_sm_serve import models as families
from omni_sm_serve.plugins.speedups import audio_decoder, pixels, text, video_decoder
from omni_sm_serve.plugins.speedups.worker import PARTS, add_speedups
from tests.support.worker import Worker

SOUND = {"extra_args": {"audio_end_in_s": 0.05}}


def returning(config, *decoded):
    """Returns a stand-in for a worker whose pipeline gives these tensors."""
    pipeline = SimpleNamespace(forward=lambda batch: [SimpleNamespace(output=tensor) for tensor in decoded])
    return SimpleNamespace(model_runner=SimpleNamespace(pipeline=pipeline), od_config=config)


def outputs_of(worker, request_id="test", **settings):
    settings = SimpleNamespace(**{"output_type": None, "enable_frame_interpolation": False} | settings)
    batch = SimpleNamespace(requests=[SimpleNamespace(request_id=request_id, sampling_params=settings)])
    return [result.output for result in worker.model_runner.pipeline.forward(batch)]


def test_every_name_that_a_family_can_select_is_a_part():
    assert set(PARTS) == set(families.family.Speedup.__args__)


@pytest.mark.parametrize(("model", "settings"), [("video", {"num_frames": 9}), ("audio", SOUND), ("image", {})])
def test_all_parts_together_give_the_engines_result_without_lora(models, model, settings, monkeypatch):
    worker = Worker(models / model)
    worker.engine.lora_manager = worker.engine.lora_manager if model == "image" else None
    monkeypatch.setattr(worker.config, "distributed_executor_backend", "mp")  # bytes have tests of their own
    cases = [("a fox", None), ("a hen " * 20, "blur"), ("an ox", "blur"), ("an ox", "noise")]
    expected = [worker.render(prompt=prompt, negative=negative, **settings) for prompt, negative in cases]
    add_speedups(lambda _: None, worker.engine)
    for (prompt, negative), plain in zip(cases, expected, strict=True):
        torch.testing.assert_close(
            worker.render(prompt=prompt, negative=negative, **settings), plain, atol=1e-4, rtol=0
        )
    assert (expected[2] - expected[1]).abs().max() > 1e-3


def test_text_encoder_gets_no_padding_and_a_negative_prompt_once_until_an_adapter_changes_it(models):
    worker, lengths = Worker(models / "video"), []
    worker.pipeline.text_encoder.encoder.register_forward_hook(lambda _, __, out: lengths.append(out[0].shape[1]))
    text.drop_padding(worker.engine), text.remember_negative_prompts(worker.engine)
    for prompt in ("a fox", "a hen " * 20):
        worker.render(prompt=prompt, negative="blur")
    worker.manager.reach_text_encoder = True
    worker.render(negative="blur")
    assert lengths == [64, 64, 128, 64, 64]


def test_audio_is_decoded_as_far_as_its_last_sample_can_see():
    torch.manual_seed(0)
    vae = diffusers.AutoencoderOobleck(encoder_hidden_size=4, decoder_channels=2, decoder_input_channels=2).double()
    latents, seconds = torch.randn(1, 2, 64, dtype=torch.float64), 0.5
    pipeline = SimpleNamespace(vae=vae, forward=lambda batch: vae.decode(latents).sample)
    batch = SimpleNamespace(sampling_params=SimpleNamespace(extra_args={"audio_end_in_s": seconds}))
    whole, kept = pipeline.forward(batch), int(seconds * vae.config.sampling_rate)
    audio_decoder.attach(SimpleNamespace(model_runner=SimpleNamespace(pipeline=pipeline)))
    short = pipeline.forward(batch)
    torch.testing.assert_close(short[..., :kept], whole[..., :kept], atol=1e-13, rtol=0)
    assert short.shape[-1] < whole.shape[-1] / 2


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("wan_2_2", [{}, {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}])
@torch.inference_mode()
def test_fused_video_decoder_and_its_encoder_equal_the_plain_ones(wan_2_2, tiled):
    torch.manual_seed(0)
    plain = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, num_res_blocks=1, **wan_2_2)
    for name, weights in plain.named_parameters():
        if name.endswith("gamma"):
            weights.uniform_(0.5, 1.5)
    if tiled:
        plain.enable_tiling(32, 32, 16, 16)
    video_decoder.speed_up(ours := copy.deepcopy(plain), video_decoder.norm_silu_with_torch)
    video, latents = torch.rand(2, 3, 9, 48, 32), torch.randn(2, 4, 3, 6, 4)
    torch.testing.assert_close(ours.decode(latents).sample, plain.decode(latents).sample, atol=1e-4, rtol=0)
    torch.testing.assert_close(*(vae.encode(video).latent_dist.mean for vae in (ours, plain)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["image", "klein"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_image_bytes_give_the_engines_own_pixels(worker, model, dtype):
    from vllm_omni.entrypoints.openai.image_api_utils import encode_image_base64_with_compression as encode

    decoded, latents = torch.randn(2, 3, 64, 48).to(dtype), torch.randn(1, 16, 8, 8)
    finish = get_diffusion_post_process_func(worker(model).config)
    expected = finish(decoded)
    pixels.for_images(stand_in := returning(worker(model).config, decoded, latents))
    converted, untouched = outputs_of(stand_in)
    assert converted.dtype == torch.uint8
    assert finish(decoded) == expected
    for kind in ("png", "jpeg"):
        for ours, theirs in zip(finish(converted), expected, strict=True):
            first, second = (Image.open(io.BytesIO(base64.b64decode(encode(it, kind)))) for it in (ours, theirs))
            assert (first.format, first.size, first.tobytes()) == (second.format, second.size, second.tobytes())
    assert untouched is latents


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_video_bytes_give_the_engines_own_frames_and_only_where_an_mp4_follows(worker, dtype):
    from vllm_omni.entrypoints.openai.video_api_utils import _coerce_video_to_uint8_frames as frames_in

    decoded, finish = torch.randn(1, 3, 5, 32, 48).to(dtype), get_diffusion_post_process_func(worker("video").config)
    pixels.for_videos(stand_in := returning(worker("video").config, decoded))
    (converted,) = outputs_of(stand_in, "video_sync-1")
    assert converted.dtype == torch.uint8
    assert np.array_equal(*(frames_in(finish(video)["payload"]["video"][0]) for video in (converted, decoded)))
    assert outputs_of(stand_in, "img_gen-1")[0] is decoded
    assert outputs_of(stand_in, "video_gen_1", enable_frame_interpolation=True)[0] is decoded
