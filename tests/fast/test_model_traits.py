"""What a model's traits do to its requests. tests/real/test_more_models.py has the same on the real engine."""

import io
import json
from dataclasses import replace

import pytest
from PIL import Image

from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.models.family import Guidance
from omni_sm_serve.plugin_api import INPUT_ROLES
from tests.support.fake_engine import KNOWN
from tests.support.media import b64, data_url, mp4, png, saved
from tests.support.servers import error_of, remarks_of

IMAGES, EDITS, SYNC = "/v1/images/generations", "/v1/images/edits", "/v1/videos/sync"
SCHEMA_FIELDS = ("prompt", "negative_prompt", "guidance_scale", "aspect_ratio")


@pytest.fixture
def serving(start, engine):
    def serve(*outputs, defaults=None, **abilities):
        own = Abilities(outputs, uses_alpha=False, **abilities)
        engine.profile = replace(KNOWN, abilities=own, sampling_defaults=defaults or {})
        return start()

    return serve


def test_defaults_fill_only_what_a_request_leaves_out(serving, engine):
    client = serving("image", defaults={"num_inference_steps": 8, "guidance_scale": 0.0, "width": 64, "height": 32})
    assert client.invoke(IMAGES, {"prompt": "a", "guidance_scale": 3}).status_code == 200
    assert engine.last.fields == {"prompt": "a", "guidance_scale": 3, "num_inference_steps": 8, "size": "64x32"}
    assert client.invoke(EDITS, {"prompt": "a", "image": b64(png())}).status_code == 200
    assert (engine.last.fields["num_inference_steps"], engine.last.fields.get("size")) == ("8", None)


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({"negative_prompt": "b"}, "ignored=negative_prompt"),
        ({"negative_prompt": "b", "guidance_scale": 1}, "ignored=negative_prompt"),
        ({"negative_prompt": "b", "guidance_scale": 1.5}, None),
        ({"negative_prompt": ""}, None),
        ({"aspect_ratio": "16:9"}, "ignored=aspect_ratio"),
    ],
)
def test_fields_that_the_model_would_not_read_are_named(serving, engine, fields, ignored):
    body = {"content": {"application/json": {"schema": {"properties": {name: {} for name in SCHEMA_FIELDS}}}}}
    engine.schema = {"paths": {IMAGES: {"post": {"requestBody": body}}}}
    client = serving("image", guidance=Guidance(usual=1), unread_fields=("aspect_ratio",))
    assert remarks_of(client.invoke(IMAGES, {"prompt": "a", **fields})) == ignored


@pytest.mark.parametrize(
    ("fields", "changed"),
    [
        ({"num_frames": 17, "size": "64x32"}, None),
        ({"num_frames": 19, "size": "64x32"}, "num_frames=17"),
        ({"num_frames": 17, "size": "70x32"}, "size=64x32"),
        ({"seconds": 1, "fps": 16, "size": "70x32"}, "num_frames=17;size=64x32"),
    ],
)
def test_a_rounded_size_or_length_is_reported(serving, fields, changed):
    client = serving("video", size_multiple=16, frame_multiple=4)
    assert remarks_of(client.invoke(SYNC, {"prompt": "a", **fields})) == changed


def test_a_photo_of_another_shape_is_cropped_to_its_middle(serving, engine):
    photo = Image.new("RGB", (192, 32), "red")
    photo.paste("blue", (64, 0, 128, 32))
    body = {"prompt": "a", "size": "32x32", "images": [{"image_url": data_url(saved(photo))}]}
    assert serving("image", image_fit="crop").invoke(EDITS, body).status_code == 200
    assert Image.open(io.BytesIO(engine.last.fields["image"].data)).getcolors() == [(32 * 32, (0, 0, 255))]


def test_a_model_that_makes_one_image_is_asked_once_for_each_with_its_own_seed(serving, engine):
    reply = serving("image", outputs_at_once=1).invoke(IMAGES, {"prompt": "a", "n": 3, "seed": 7})
    assert len(reply.json()["data"]) == 3
    assert [(seen.fields["n"], seen.fields["seed"]) for seen in engine.seen] == [(1, 7), (1, 8), (1, 9)]


def test_a_video_or_mask_that_the_model_would_ignore_is_refused(serving, engine):
    client = serving("video", reads_video=False)
    for name, file in (("input_reference", mp4(5)), ("mask", png())):
        assert name in error_of(client.invoke(SYNC, {"prompt": "a", name: b64(file)}), 400)
    assert not engine.seen


def test_conditions_reach_the_plugin_with_their_roles_and_the_sources_length(serving, engine):
    client = serving("video", takes_conditions=True, usual_frames=81, frame_multiple=4)
    body = {"prompt": "a", "input_reference": b64(mp4(9)), "mask": b64(png())}
    assert remarks_of(client.invoke(SYNC, body)) == "num_frames=9"
    assert sorted(json.loads(engine.last.fields["extra_params"])[INPUT_ROLES]) == ["mask", "source"]
    assert "needs a source" in error_of(client.invoke(SYNC, {"prompt": "a", "mask": b64(png())}), 400)
