"""What the pipelines do not declare, against their source."""

import inspect
import re
from pathlib import Path

import pytest

from omni_sm_serve import models


@pytest.fixture(scope="module")
def sources():
    """The module of each pipeline, by the engine's name for it."""
    from vllm_omni.diffusion import registry

    root = Path(inspect.getfile(registry)).parent / "models"
    files = {name: root / folder / f"{module}.py" for name, (folder, module, _) in registry._DIFFUSION_MODELS.items()}
    return {name: file.read_text() for name, file in files.items() if file.exists()}


def having(sources, trait):
    names = {name for name in sources if trait(models.of_pipeline(name)[1])}
    assert names
    return names


def test_each_family_names_only_pipelines_that_an_engine_has(sources):
    exact = {name for family in models.families() for name in family.pipelines if "*" not in name}
    assert exact - sources.keys() <= {"HiDreamImagePipeline"}  # which 0.32 has dropped


def test_pipelines_for_text_alone_read_no_media(sources):
    text_only = having(sources, lambda traits: traits.image_input == "never")
    assert [name for name in text_only if "multi_modal_data" in sources[name]] == []


def test_pipelines_that_need_an_image_refuse_to_run_without(sources):
    refusal = re.compile(
        r"raise ValueError\(\s*['\"]+[^\n]*(no (input|reference)? ?image|image is required|I2V requires)", re.I
    )
    needing = having(sources, lambda traits: traits.image_input == "needed")
    assert [name for name in needing if not refusal.search(sources[name])] == []


def test_only_the_listed_pipelines_read_a_mask_or_alpha(sources):
    assert {name for name, source in sources.items() if '"mask_image"' in source} == having(
        sources, lambda traits: traits.max_masked_pixels
    )
    assert {name for name, source in sources.items() if re.search(r'color_format.* = "RGBA"', source)} == having(
        sources, lambda traits: traits.uses_alpha
    )
