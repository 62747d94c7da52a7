"""What the pipelines do not declare, against their source."""

import inspect
import re
from pathlib import Path

import pytest

from omni_sm_serve import models
from omni_sm_serve.models.family import SAMPLING_FIELDS

# Robot policies read their observations from `extra_args`, and the others are later stages of a model.
GIVEN_INPUTS_ANOTHER_WAY = {"Gr00tN1d7Pipeline", "Pi0Pipeline", "DreamZeroPipeline", "InternVLAA1Pipeline"}
GIVEN_INPUTS_ANOTHER_WAY |= {"MammothModa2DiTPipeline", "MingImagePipeline", "MingImageDiffusionPipeline"}
GIVEN_INPUTS_ANOTHER_WAY |= {"MingImageLayeredDiffusionPipeline", "Pi05Pipeline"}


@pytest.fixture(scope="module")
def files():
    """The module of each pipeline, by the engine's name for it."""
    from vllm_omni.diffusion import registry

    root = Path(inspect.getfile(registry)).parent / "models"
    found = {
        name: root / folder.replace(".", "/") / f"{module}.py"
        for name, (folder, module, _) in registry._DIFFUSION_MODELS.items()
    }
    return {name: file for name, file in found.items() if file.exists()}


@pytest.fixture(scope="module")
def sources(files):
    return {name: file.read_text() for name, file in files.items()}


@pytest.fixture(scope="module")
def packages(files):
    """All modules of each pipeline's folder, where its base classes and helpers are."""
    return {name: "".join(map(Path.read_text, file.parent.glob("*.py"))) for name, file in files.items()}


def having(sources, trait):
    names = {name for name in sources if trait(models.of_pipeline(name)[1])}
    assert names
    return names


def test_each_family_names_only_pipelines_that_an_engine_has(sources):
    exact = {name for family in models.families() for name in family.pipelines if "*" not in name}
    assert exact - sources.keys() <= {"HiDreamImagePipeline"}  # which 0.32 has dropped


def test_a_class_has_the_traits_of_the_engines_name_for_it():
    from vllm_omni.diffusion import registry

    classes = {name: own for name, (_, _, own) in registry._DIFFUSION_MODELS.items()}
    assert [name for name, own in classes.items() if models.of_pipeline(own) != models.of_pipeline(name)] == []
    assert all(classes[name] == own for family in models.families() for own, name in family.engine_names.items())


def test_the_sampling_fields_that_are_named_as_unread_are_those_that_the_source_lacks(sources):
    def reads(source, field):
        direct = rf"(sampling_params|sampling|common)\.{field}\b|extra\w*(\.get\(|\[)\"{field}\""
        helper = {"guidance_scale": "guidance_scales", "guidance_scale_2": "guidance_scales"}.get(field, field)
        return re.search(rf"{direct}|resolve_wan_{helper}\(", source)

    for name in having(sources, lambda traits: traits.unread_fields):
        if "DMD2" not in name:  # those share a module with the pipeline whose fields they overwrite
            unread = set(models.of_pipeline(name)[1].unread_fields).intersection(SAMPLING_FIELDS)
            assert unread == {field for field in SAMPLING_FIELDS if not reads(sources[name], field)}, name
    assert '.get("negative_prompt")' not in sources["Flux2KleinPipeline"]


def test_pipelines_for_text_alone_read_no_media(sources):
    text_only = having(sources, lambda traits: traits.image_input == "never")
    # That one shares its module with the pipeline for text or image, whose checkpoints it cannot load.
    assert [name for name in text_only if "multi_modal_data" in sources[name]] == ["WanT2VDMD2Pipeline"]


def test_pipelines_that_read_no_media_are_known_as_such(packages):
    reading_none = {name for name, source in packages.items() if "multi_modal_data" not in source}
    unknown = reading_none - having(packages, lambda traits: traits.image_input == "never")
    assert unknown <= GIVEN_INPUTS_ANOTHER_WAY


def test_pipelines_that_take_no_video_read_none(packages, sources):
    reads_video = re.compile(r'multi_modal_data(\.get\(|\[)"video"')
    assert [name for name in having(sources, lambda it: not it.reads_video) if reads_video.search(sources[name])] == []
    assert reads_video.search(sources["WanVACEPipeline"])
    assert not reads_video.search(packages["LTX2Pipeline"])


def test_pipelines_that_need_an_image_refuse_to_run_without(sources, packages):
    refusal = re.compile(
        r"raise \w+Error\(\s*['\"]+[^\n]*(no (input|reference)? ?image|image is required|I2V requires"
        r"|requires (exactly one|a first-frame) image|Missing preprocess images)",
        re.I,
    )
    needing = having(sources, lambda traits: traits.image_input == "needed")
    sources = sources | {name: packages[name] for name in ("LTX2I2VDMD2Pipeline", "SanaWmPipeline")}
    assert [name for name in needing if not refusal.search(sources[name])] == []


def test_pipelines_that_are_given_a_length_make_video_by_the_engines_table_or_ours(sources):
    from vllm_omni.diffusion.model_metadata import get_diffusion_model_metadata

    with_length = having(sources, lambda traits: traits.usual_frames or traits.chooses_length)
    undeclared = {name for name in with_length if get_diffusion_model_metadata(name).final_output_type != "video"}
    assert undeclared <= having(sources, lambda traits: traits.makes_video)


def test_the_usual_length_stands_in_the_pipelines_source(packages):
    lengths = {name: models.of_pipeline(name)[1].usual_frames for name in having(packages, lambda it: it.usual_frames)}
    assert [
        name
        for name, frames in lengths.items()
        if not re.search(rf"(?i)(num_frames|frame_num).*\b{frames}\b", packages[name])
    ] == []


def test_only_the_listed_pipelines_read_a_mask_or_alpha(sources):
    assert {name for name, source in sources.items() if '"mask_image"' in source} == having(
        sources, lambda traits: traits.max_masked_pixels
    )
    assert {name for name, source in sources.items() if re.search(r'color_format.* = "RGBA"', source)} == having(
        sources, lambda traits: traits.uses_alpha
    )


def test_nextstep_calls_the_module_that_stands_for_its_denoiser(sources):
    [name] = models.of_pipeline("NextStep11Pipeline")[1].denoisers
    assert f"self.{name}(" in sources["NextStep11Pipeline"]
