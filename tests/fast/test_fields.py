"""Spellings, ignored fields, bounds and replies, at their edges."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image
from starlette.responses import JSONResponse, Response

from omni_sm_serve import aws
from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.error_shape import engine_error
from omni_sm_serve.protocol.fields import NESTS
from tests.support.fake_engine import AUTOREGRESSIVE, KNOWN
from tests.support.files import chat_about
from tests.support.media import b64, data_url, pixels, png, saved
from tests.support.servers import ATTRIBUTES, error_of, remarks_of, wait_until

IMAGES, CHAT, SYNC, BATCH = (
    "/v1/images/generations",
    "/v1/chat/completions",
    "/v1/videos/sync",
    "/v1/audio/speech/batch",
)
PICTURE = data_url(png())
VIDEO = replace(KNOWN, main_route=SYNC, abilities=Abilities(("video",)))


def operation(**properties):
    return {"post": {"requestBody": {"content": {"application/json": {"schema": {"properties": properties}}}}}}


@pytest.fixture(autouse=True)
def known_engine(engine):
    engine.profile = KNOWN
    engine.schema = {
        "paths": {
            IMAGES: operation(prompt={}, size={}, seed={}, n={}, num_inference_steps={}, output_format={}),
            CHAT: operation(messages={}, max_tokens={}, n={}),
            BATCH: operation(items={"items": {"$ref": "#/components/schemas/Item"}}),
            "/v1/omni/sleep": operation(level={}),
        },
        "components": {"schemas": {"Item": {"properties": {"input": {}}}}},
    }


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"steps": 1, "größe": 2, "nothing": None}, "steps+gr%C3%B6%C3%9Fe"),
        ({"seed": 1, "extra_body": {"seed": 2, "n": 1}}, "extra_body.seed"),
        ({"size": "64x64", "width": 32, "height": 32}, "width+height"),
        ({"width": 32, "extra_body": "text"}, "width+extra_body"),
        ({"a secret\r\nline": 1, "b": 1}, "b+1_more"),
        (dict.fromkeys("abcdefghijklmopqrstuvwxyz", 1), "+".join("abcdefghijklmopqrstu") + "+5_more"),
    ],
)
def test_ignored_fields_are_named_in_the_reply_and_refused_when_strict(client, engine, body, named):
    assert remarks_of(client.invoke(IMAGES, body)) == f"ignored={named}"
    assert "secret" not in error_of(client.invoke(IMAGES, body, attributes="strict=True"), 400)
    assert len(engine.seen) == 1


def test_header_fits_sagemaker_and_the_client_reads_it(client, logged):
    body = {f"{'é' * 50}{index}": 1 for index in range(9)}
    assert len(client.invoke(IMAGES, body).headers[ATTRIBUTES]) <= limits.ATTRIBUTE_CHARS
    assert aws.Client(client.url).invoke(IMAGES, body).ignored == (next(iter(body)), "8_more")


def test_language_model_keeps_its_nulls_and_batch_items_are_looked_at(start, engine):
    engine.profile = AUTOREGRESSIVE
    client, body = start(), {"messages": [], "max_tokens": None, "n": 2, "modalities": ["text"]}
    assert (client.invoke(CHAT, body, attributes="strict=true").status_code, engine.last.fields) == (200, body)
    reply = client.invoke(BATCH, {"items": [{"input": "a", "seed": 1, "pitch": 2}]})
    assert (remarks_of(reply), reply.json()["ignored_fields"]) == ("ignored=items.pitch", ["items.pitch"])
    assert engine.last.fields == {"input": "a", "seed": 1, "response_format": "wav"}


@pytest.mark.parametrize(
    ("route", "body", "setting"),
    [
        (IMAGES, {"extra_params": {"num_steps": "11"}}, "STEPS"),
        (IMAGES, {"extra_params": {"sigmas": [0.5] * 11}}, "STEPS"),
        (CHAT, {"sampling_params_list": [{}, {"num_inference_steps": 11}]}, "STEPS"),
        (SYNC, {"seconds": "3", "fps": 10}, "FRAMES"),
        (SYNC, {"num_frames": 9, "enable_frame_interpolation": True, "frame_interpolation_exp": 2}, "FRAMES"),
        (SYNC, {"fps": 100}, "FRAMES"),
        (f"{CHAT}/batch", {"messages": [[], []], "n": 2}, "OUTPUTS"),
    ],
)
def test_bounds_hold_wherever_the_amount_is_written(start, engine, route, body, setting):
    engine.profile = VIDEO
    engine.schema["paths"][IMAGES] = operation(extra_params={})
    client = start(OMNI_SM_MAX_STEPS="10", OMNI_SM_MAX_FRAMES="20", OMNI_SM_MAX_OUTPUTS="3")
    assert f"OMNI_SM_MAX_{setting}" in error_of(client.invoke(route, body), 400)
    assert start().invoke(route, body | {"fps": 10}).status_code == 200


def test_settings_that_have_passed_vouch_for_no_other_value(client):
    body = {"prompt": "a", "seed": 1, "size": "64x64", "num_inference_steps": 2}
    assert [client.invoke(IMAGES, body).status_code for _ in range(2)] == [200, 200]
    changes = [{"prompt": "a" * 40_000}, {"seed": 2**64}, {"size": "9999x9999"}, {"num_inference_steps": 2000}]
    assert [client.invoke(IMAGES, body | change).status_code for change in changes] == [413, 400, 400, 400]
    assert [remarks_of(client.invoke(IMAGES, body | {"steps": 1})) for _ in range(2)] == ["ignored=steps"] * 2


@pytest.mark.parametrize(
    "content",
    [
        ["a cat", {"image": PICTURE}],
        [{"text": "a cat"}, {"type": "image", "image": {"url": PICTURE}}],
        [{"type": "text", "text": "a cat", "image_url": {"url": PICTURE}}],
    ],
)
def test_diffusion_chat_gets_every_part_in_the_one_spelling(client, engine, content):
    client.invoke(CHAT, {"messages": [{"role": "user", "content": content}]})
    assert engine.last.fields["messages"] == chat_about(PICTURE, text="a cat")


def test_size_that_a_mask_rules_out_is_named(start, engine):
    engine.profile = replace(KNOWN, abilities=Abilities(("image",), reads_mask=True, max_masked_pixels=1024 * 1024))
    client, body = start(), {"image": PICTURE, "mask": PICTURE}
    replies = [client.invoke("/v1/images/edits", body | {"size": size}) for size in ("1024x1024", "1536x1024")]
    assert [remarks_of(reply) for reply in replies] == [None, "ignored=size"]


def test_video_of_an_unlisted_model_lasts_four_seconds(start, engine):
    engine.profile = VIDEO
    start().invoke(SYNC, {"prompt": "a"})
    assert engine.last.fields == {"prompt": "a", "seconds": "4"}


def test_compressed_body_gets_a_415_and_a_mislabelled_one_passes(client):
    for headers in ({"Content-Encoding": "gzip"}, {}):
        assert "gzip" in error_of(client.invoke(IMAGES, content=gzip.compress(b"{}"), headers=headers), 415)
    assert "br" in error_of(client.invoke(None, content=b"\x0b\x01", headers={"Content-Encoding": "br"}), 415)
    assert client.invoke(IMAGES, {}, headers={"Content-Encoding": "gzip"}).status_code == 200


def test_suffix_of_output_must_be_a_format_that_the_request_gets(start, engine):
    client = start(OMNI_SM_S3_PREFIXES="s3://bucket")
    assert "png" in error_of(client.invoke(IMAGES, {}, attributes="output=s3://bucket/a.gif"), 400)
    refused = client.invoke(IMAGES, {"output_format": "png"}, attributes="output=s3://bucket/a.JPG")
    assert "output_format" in error_of(refused, 400)
    engine.reply(IMAGES, JSONResponse({}, 418))  # so that nothing is stored
    client.invoke(IMAGES, {"response_format": "url"}, attributes="output=s3://bucket/a.JPG")
    assert engine.last.fields == {"output_format": "jpeg"}


@pytest.mark.parametrize("body", [{}, {"size": "1024x1024"}])
def test_only_a_reply_over_sagemakers_limit_is_deflated(start, engine, logged, body):
    engine.profile = replace(KNOWN, abilities=Abilities(("image",), size_multiple=16))
    client = start()
    plain = b64(saved(Image.linear_gradient("L").resize((1024, 1024)).convert("RGB"), compress_level=0))

    def images_for(*encoded):
        engine.reply(IMAGES, JSONResponse({"data": [{"b64_json": image} for image in encoded]}))
        return [item["b64_json"] for item in client.invoke(IMAGES, body).json()["data"]]

    assert images_for(plain) == [plain]
    first, second = images_for(plain, plain)
    assert len(first + second) < len(plain) / 10
    assert (pixels(first) == pixels(plain)).all()
    assert "output=" not in logged.text
    images_for(*[b64(png(1024, 1024))] * 2)
    wait_until(lambda: "output=" in logged.text)


def test_reply_has_the_true_size_is_never_empty_and_keeps_its_file_name(client, engine):
    engine.reply(
        IMAGES, JSONResponse({"size": "9x9", "data": [{"b64_json": b64(saved(Image.new("L", (8, 4)), "JPEG"))}]})
    )
    assert client.invoke(IMAGES, {}).json()["size"] == "8x4"
    engine.reply(IMAGES, JSONResponse({"data": []}))
    assert "without an image" in error_of(client.invoke(IMAGES, {}), 502)
    engine.reply(IMAGES, Response(png(), 200, {"content-disposition": "attachment"}, "image/png"))
    assert client.invoke(IMAGES, {}).headers["content-disposition"] == "attachment"


@pytest.mark.parametrize(
    "dump",
    [
        "1 validation error for Request\nfps\n  Input should be less than 9 [type=less, input_value='secret']\n",
        "1 validation error:\n  {'loc': ('body', 'fps', 'int'), 'msg': 'Input should be less than 9', 'input': 'a'}",
        "1 validation error:\n  {'loc': 'body.fps', 'msg': 'Input should be less than 9', 'input': 'secret'}",
    ],
)
def test_validators_dump_becomes_plain_words_without_the_value(dump):
    error = engine_error(500, json.dumps({"detail": dump}).encode())
    assert (error.status, str(error)) == (400, "fps: Input should be less than 9.")


def test_sampling_value_that_the_engine_refuses_with_a_500_gets_a_400():
    error = engine_error(500, b'{"detail": "Speech generation failed: top_k must be an integer, got float"}')
    assert (error.status, error.param) == (400, "top_k")


def test_schema_lists_no_admin_route_even_if_it_is_opened(start, engine):
    assert list(start(OMNI_SM_EXTRA_ROUTES="/v1/omni/sleep").get("/openapi.json").json()["paths"]) == [CHAT, IMAGES]
    engine.schema = None
    assert "no schema" in error_of(start().get("/openapi.json"), 404)


def test_validation_does_not_depend_on_earlier_requests(client):
    bodies = ({"prompt": "a fox", "num_inference_steps": steps} for steps in (True, 1, True))
    assert [client.invoke(IMAGES, body).status_code for body in bodies] == [400, 200, 400]


@pytest.mark.parametrize("nest", NESTS)
def test_bounds_hold_in_every_object_of_more_fields(client, nest):
    body = {"prompt": "a fox", "messages": [], "extra_args": {}} | {nest: {"num_inference_steps": 10**6}}
    assert "OMNI_SM_MAX_STEPS" in error_of(client.invoke(CHAT, body), 400)


ONE_MORE_ROW = """
from omni_sm_serve.protocol.fields import FIELDS, Field, Role, Type
FIELDS["passes"] = Field(("video",), aliases={"video": ("rounds",)}, type=Type.WHOLE, at_most=9, varies_in_batch=True)
FIELDS["sketch"] = Field(("video",), part="file", media=Role.IMAGE)
FIELDS["pitch"] = Field(("speech",), at_most=4)

import pytest
from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.gateway.request import batch_key, bounds, normalize
from omni_sm_serve.gateway.request.media.locate import find_media
from omni_sm_serve.protocol.fields import Kind, kind_of
from omni_sm_serve.protocol.routes import SPEECH, VIDEO

normalize.translate(VIDEO, fields := {"rounds": 10, "sketch": "AAAA"}, EngineProfile())
with pytest.raises(Exception, match="passes must be at most 9"):
    bounds.validate_values(VIDEO, fields, (), draws=True)
with pytest.raises(Exception, match="pitch must be at most 4"):
    bounds.validate_values(SPEECH, {"pitch": 5}, (), draws=False)
assert batch_key.settings_key(fields) == batch_key.settings_key({})
assert [found.role for found in find_media(VIDEO, fields, users_alone=False)] == [Role.IMAGE]
assert ("passes" in VIDEO.form.text, "sketch" in VIDEO.form.files, kind_of("sketch")) == (True, True, Kind.MEDIA)
"""


def test_one_row_gives_a_field_all_of_its_rules():
    subprocess.run([sys.executable, "-c", ONE_MORE_ROW], check=True)
