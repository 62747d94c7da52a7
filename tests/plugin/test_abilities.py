"""What the pipelines do not declare, against their source."""

import inspect
import re
from pathlib import Path

import pytest

from omni_sm_serve import abilities


@pytest.fixture(scope="module")
def sources():
    """The module of each pipeline, by the engine's name for it."""
    from vllm_omni.diffusion import registry

    models = Path(inspect.getfile(registry)).parent / "models"
    files = {name: models / folder / f"{module}.py" for name, (folder, module, _) in registry._DIFFUSION_MODELS.items()}
    return {name: file.read_text() for name, file in files.items() if file.exists()}


def test_pipelines_for_text_alone_read_no_media(sources):
    assert [name for name in abilities.TEXT_ONLY if "multi_modal_data" in sources[name]] == []


def test_pipelines_that_need_an_image_refuse_to_run_without(sources):
    refusal = re.compile(
        r"raise ValueError\(\s*['\"]+[^\n]*(no (input|reference)? ?image|image is required|I2V requires)", re.I
    )
    assert [name for name in abilities.NEEDS_IMAGE if not refusal.search(sources[name])] == []


def test_only_the_listed_pipelines_read_a_mask_or_alpha(sources):
    assert {name for name, source in sources.items() if '"mask_image"' in source} == abilities.READS_MASK
    assert {
        name for name, source in sources.items() if re.search(r'color_format.* = "RGBA"', source)
    } == abilities.USES_ALPHA
