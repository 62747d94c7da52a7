"""What a model's traits do to its requests. tests/real/test_more_models.py has the same on the real engine."""

import io
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from omni_sm_serve import engine_info, models
from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.gateway import postprocess
from omni_sm_serve.models.family import Guidance
from omni_sm_serve.plugin_api import INPUT_ROLES
from tests.support.fake_engine import KNOWN
from tests.support.files import chat_about
from tests.support.media import b64, data_url, mp4, png, saved
from tests.support.servers import error_of, remarks_of

IMAGES, EDITS, SYNC = "/v1/images/generations", "/v1/images/edits", "/v1/videos/sync"
CHAT = "/v1/chat/completions"
SCHEMA_FIELDS = ("prompt", "negative_prompt", "guidance_scale", "aspect_ratio")


@pytest.fixture
def serving(start, engine):
    def serve(*outputs, kind="diffusion", defaults=None, **abilities):
        own = Abilities(outputs, uses_alpha=False, **abilities)
        engine.profile = replace(KNOWN, kind=kind, abilities=own, sampling_defaults=defaults or {})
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


def test_a_lone_side_takes_the_other_from_the_default_and_a_chat_edit_takes_no_size(serving, engine):
    client = serving("image", defaults={"width": 64, "height": 48})
    for route, body in ((IMAGES, {"prompt": "a"}), (CHAT, {"messages": chat_about()})):
        assert remarks_of(client.invoke(route, body | {"width": 32}, attributes="strict=true")) is None
        assert engine.last.fields["size"] == "32x48"
    assert client.invoke(CHAT, {"messages": chat_about(data_url(png()))}).status_code == 200
    assert "size" not in engine.last.fields


def test_defaults_are_read_from_text_and_from_the_deploy_file_and_others_are_warned_of(monkeypatch):
    warned, given = [], json.dumps({"0": {"num_inference_steps": "3", "seed": "any", "fps": 8}})
    monkeypatch.setattr(engine_info.log, "warning", lambda _, name: warned.append(name))
    client = SimpleNamespace(default_sampling_params_list=[SimpleNamespace(num_frames=33)])
    state = SimpleNamespace(args=SimpleNamespace(default_sampling_params=given), engine_client=client)
    assert engine_info._sampling_defaults(state, "", 0) == {"num_frames": 33, "num_inference_steps": 3, "fps": 8}
    assert warned == ["seed"]


@pytest.mark.parametrize(
    ("source", "fields", "sent"),
    [
        (None, {}, ("9", "12")),
        (None, {"seconds": 2}, ("25", "12")),
        ((12, 8), {}, ("13", "8")),
        ((17, 8), {"seconds": 2}, ("17", "8")),
        ((5, 30), {"num_frames": 9}, ("9", "30")),
        ((5, 30), {"seconds": 1, "fps": 16}, ("17", "16")),
    ],
)
def test_length_and_rate_are_the_callers_then_the_sources_then_the_defaults(serving, engine, source, fields, sent):
    client = serving(
        "video", defaults={"num_frames": 8, "fps": 12}, takes_conditions=True, usual_frames=81, frame_multiple=4
    )
    video = source and b64(mp4(source[0], rate=source[1]))
    reply = client.invoke(SYNC, {"prompt": "a", "video_reference": video, **fields})
    assert (engine.last.fields["num_frames"], engine.last.fields["fps"]) == sent
    assert remarks_of(reply) == (None if "num_frames" in fields else f"num_frames={sent[0]}")


def test_a_sources_rate_cannot_lift_the_limit_on_frames(serving):
    client = serving("video", takes_conditions=True, usual_frames=81, frame_multiple=4)
    body = {"prompt": "a", "video_reference": b64(mp4(5, rate=600)), "seconds": 10}
    assert "OMNI_SM_MAX_FRAMES" in error_of(client.invoke(SYNC, body), 400)


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({}, None),
        ({"guidance_scale": 0}, "ignored=guidance_scale"),
        ({"true_cfg_scale": 4}, "ignored=true_cfg_scale"),
        ({"true_cfg_scale": 4, "negative_prompt": " "}, None),
        ({"true_cfg_scale": 1}, None),
    ],
)
def test_an_unread_scale_is_named_only_if_the_caller_has_sent_it(serving, fields, ignored):
    guidance = Guidance(usual=4, field="true_cfg_scale", needs_negative_prompt=True)
    defaults = {"guidance_scale": 2, "true_cfg_scale": 3}
    client = serving("image", defaults=defaults, guidance=guidance, unread_fields=("guidance_scale",))
    assert remarks_of(client.invoke(EDITS, {"prompt": "a", "image": b64(png()), **fields})) == ignored


@pytest.mark.parametrize(
    ("sides", "said"), [((70, 50), {"size": "64x48"}), ((0, 50), {"size": "64x48"}), ((64, 0), {})]
)
def test_an_image_of_another_size_than_was_asked_for_is_reported(sides, said):
    image, request = png(64, 48), SimpleNamespace(sides_asked=sides)
    chat = {"choices": [{"message": {"content": [{"image_url": {"url": data_url(image)}}]}}]}
    for reply in (chat, {"data": [{"b64_json": b64(image)}]}):
        assert postprocess.changed_size(request, "application/json", json.dumps(reply).encode()) == said
    assert postprocess.changed_size(request, "image/png", image) == said


def test_chat_refuses_a_lone_side_that_is_too_small_and_several_images_that_it_cannot_join(serving, engine):
    client, ask = serving("image", kind="mixed", size_multiple=16, outputs_at_once=1), {"messages": chat_about()}
    assert "16 would work" in error_of(client.invoke(CHAT, ask | {"width": 8}), 400)
    assert "Set n to 1" in error_of(client.invoke(CHAT, ask | {"n": 2, "stream": True}), 400)
    assert "Set n to 1" in error_of(client.invoke(f"{CHAT}/batch", {"messages": [chat_about()], "n": 2}), 400)
    assert "Set n to 1" in error_of(client.post("/invocations", json=ask | {"n": 2, "stream": True}), 400)
    assert not engine.seen


def test_a_size_over_the_limit_is_not_told_that_a_rounded_one_would_work(serving):
    client = serving("image", size_multiple=16, rounds_size=False, max_pixels=2**20)
    assert "over the limit" in error_of(client.invoke(IMAGES, {"prompt": "a", "size": "99999x99999"}), 400)
    assert "992x992 would work" in error_of(client.invoke(IMAGES, {"prompt": "a", "size": "999x999"}), 400)


def test_an_animation_or_a_lone_image_in_a_list_is_the_input_image_of_a_model_that_takes_one(serving, engine):
    client, red, blue = serving("video", reads_video=False), *(Image.new("RGB", (8, 8), it) for it in ("red", "blue"))
    moving = b64(saved(red, "GIF", save_all=True, append_images=[blue]))
    assert client.invoke(SYNC, {"prompt": "a", "input_reference": moving}).status_code == 200
    assert Image.open(io.BytesIO(engine.last.fields["input_reference"].data)).tobytes() == red.tobytes()
    assert client.invoke(SYNC, {"prompt": "a", "input_references": [data_url(png())]}).status_code == 200
    assert (engine.last.fields["input_reference"].data, "input_references" in engine.last.fields) == (png(), False)


@pytest.mark.parametrize(("delays", "rate"), [([70] * 9, "14"), ([100] * 2, "10"), ([130] * 4 + [900], "8")])
def test_a_gif_as_the_source_keeps_its_rate(serving, engine, delays, rate):
    first, *rest = (Image.new("L", (8, 8), 20 * step) for step in range(len(delays)))
    source = b64(saved(first, "GIF", save_all=True, append_images=rest, duration=delays))
    client = serving("video", takes_conditions=True, usual_frames=81)
    assert client.invoke(SYNC, {"prompt": "a", "input_reference": source}).status_code == 200
    assert engine.last.fields["fps"] == rate


def test_cfg_scale_in_chat_is_true_cfg_scale_and_outranks_its_default(serving, engine):
    client = serving("image", defaults={"true_cfg_scale": 1}, guidance=Guidance(usual=4, field="true_cfg_scale"))
    assert client.invoke(CHAT, {"messages": chat_about(), "cfg_scale": 3}).status_code == 200
    assert (engine.last.fields["true_cfg_scale"], "cfg_scale" in engine.last.fields) == (3, False)


def test_a_model_that_reads_masks_reads_strength_only_beside_one(serving):
    client, edit = serving("image", max_masked_pixels=1024**2), {"prompt": "a", "image": b64(png()), "strength": 0.5}
    assert "together with mask" in error_of(client.invoke(EDITS, edit, attributes="strict=true"), 400)
    for name in ("mask", "reference_image"):
        assert remarks_of(client.invoke(EDITS, edit | {name: b64(png())})) is None


def test_a_chats_unread_scale_must_still_be_a_number(serving, engine):
    body = {"content": {"application/json": {"schema": {"properties": {"messages": {}}}}}}
    engine.schema = {"paths": {CHAT: {"post": {"requestBody": body}}}}
    client = serving("image", unread_fields=("guidance_scale",), chat_fields=("guidance_scale",))
    assert (
        remarks_of(client.invoke(CHAT, {"messages": chat_about(), "guidance_scale": "4"})) == "ignored=guidance_scale"
    )
    assert engine.last.fields["guidance_scale"] == 4
    assert "must be" in error_of(client.invoke(CHAT, {"messages": chat_about(), "guidance_scale": "high"}), 400)


@pytest.mark.parametrize(
    ("name", "second", "unread"),
    [
        ("Wan22I2VPipeline", None, ("guidance_scale_2", "boundary_ratio")),
        ("Wan22I2VPipeline", object(), ()),
        ("Wan22Pipeline", None, ()),
    ],
)
def test_wan_for_images_has_a_second_scale_only_with_a_second_expert(name, second, unread):
    usual = {"vae_scale_factor_spatial": 8, "vae_scale_factor_temporal": 4, "expand_timesteps": False}
    pipeline = type(name, (), usual | {"boundary_ratio": None, "transformer_2": second})()
    assert models.of_pipeline(name)[0].read_pipeline(pipeline)["unread_fields"] == unread
