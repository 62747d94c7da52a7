"""FLUX.2-klein with a mask, in the engine's own worker."""

import io

import pytest
import torch
from PIL import Image

from omni_sm_serve import models
from omni_sm_serve.models.family import Traits
from tests.support.media import png


@pytest.fixture
def edit(worker):
    from vllm_omni.diffusion.request import OmniDiffusionRequest
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    from omni_sm_serve.plugins.models import flux2

    klein = worker("klein")

    def edit(mask, size=(64, 64)):
        settings = OmniDiffusionSamplingParams(width=size[0], height=size[1], num_inference_steps=2, seed=7)
        inputs = {"image": [Image.open(io.BytesIO(png(*mask.size)))], "mask_image": mask}
        request = OmniDiffusionRequest({"prompt": "a fox", "multi_modal_data": inputs}, settings, "test")
        flux2.prepare_request(request, klein.pipeline)
        return klein.engine.execute_model(request, klein.config).output

    return edit


def halves(mode, left, right):
    mask = Image.new(mode, (64, 64), right)
    mask.paste(left, (0, 0, 32, 64))
    return mask


def test_transparent_hole_and_white_strokes_both_mark_what_is_edited(edit):
    expected = edit(halves("L", 255, 0))
    assert not torch.equal(expected, edit(halves("L", 0, 255)))
    pale, nearly_opaque = ((0, 0, 0, 0), (200, 200, 200, 255)), ((255, 255, 255, 254), (0, 0, 0, 255))
    for left, right in [
        pale,
        nearly_opaque,
        ((0, 0, 0, 0), (9, 9, 9, 255)),
        ((255, 255, 255, 0), (255,) * 4),
        ((255,) * 4, (0,) * 4),
    ]:
        assert torch.equal(expected, edit(halves("RGBA", left, right)))


def test_mask_is_cropped_with_its_image(edit):
    untouched, at_the_edge, in_the_middle = (Image.new("L", (192, 64)) for _ in range(3))
    at_the_edge.paste(255, (0, 0, 48, 64))
    in_the_middle.paste(255, (64, 0, 96, 64))
    assert torch.equal(edit(at_the_edge), edit(untouched))
    assert not torch.equal(edit(in_the_middle), edit(untouched))


def test_image_is_scaled_to_the_result_and_that_to_a_megapixel(edit, monkeypatch):
    assert edit(halves("L", 255, 0), (96, 64)).shape[-2:] == (64, 96)
    monkeypatch.setattr(models, "of_pipeline", lambda name: (None, Traits(max_masked_pixels=64 * 128)))
    assert edit(Image.new("L", (256, 128), 255), (256, 128)).shape[-2:] == (64, 128)
