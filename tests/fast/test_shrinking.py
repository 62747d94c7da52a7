"""The clients shrink images that SageMaker would refuse."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from omni_sm_serve import aws
from omni_sm_serve.aws.runtime.shrinking import fitted
from omni_sm_serve.protocol.media import to_upload
from tests.support.media import b64, data_url, png, saved, wav

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1600, 3), np.uint8))


def opened(text):
    return Image.open(io.BytesIO(to_upload("image", text).read()))


def test_photo_over_the_limit_reaches_an_endpoint_shrunk_and_a_container_whole(engine, target, caplog):
    aws.Client(target).invoke("/v1/images/edits", {"prompt": "a", "image": saved(NOISE)})
    arrived, is_endpoint = Image.open(io.BytesIO(engine.last.fields["image"].data)), "://" not in target
    assert (arrived.size, arrived.format) == (NOISE.size, "JPEG" if is_endpoint else "PNG")
    assert ("Sending image as a 1600x1200 JPEG" in caplog.text) == is_endpoint


def test_turned_photo_and_its_mask_keep_one_size_and_the_mask_its_alpha():
    exif = Image.Exif()
    exif[0x0112] = 6
    mask = Image.new("RGBA", (1200, 1600))
    chat = [{"content": [{"image_url": {"url": data_url(saved(NOISE, "JPEG", quality=98, exif=exif))}}]}]
    body = {"messages": chat, "mask": b64(saved(mask)), "reference_image": data_url(png()), "prompt": b64(saved(mask))}
    sent = json.loads(text := fitted(json.dumps(body).encode(), 900_000))
    photo, mask = opened(sent["messages"][0]["content"][0]["image_url"]["url"]), opened(sent["mask"])
    assert (len(text) <= 900_000, photo.size, mask.mode) == (True, mask.size, "RGBA")
    assert photo.width < photo.height < 1600
    assert (sent["reference_image"], sent["prompt"]) == (body["reference_image"], body["prompt"])


def test_white_mask_keeps_the_white_under_its_hole():
    mask = Image.new("RGBA", NOISE.size, "white")
    mask.paste((255, 255, 255, 0), (0, 0, 800, 1200))
    sent = json.loads(fitted(json.dumps({"image": b64(saved(NOISE)), "mask": b64(saved(mask))}).encode(), 900_000))
    assert opened(sent["mask"]).width < mask.width
    assert {colour for _, colour in opened(sent["mask"]).getcolors()} == {(255, 255, 255, 0), (255,) * 4}


def test_screenshot_with_an_unused_alpha_becomes_a_jpeg_of_its_size():
    body = json.dumps({"image": b64(saved(NOISE.convert("RGBA")))}).encode()
    sent = opened(json.loads(fitted(body, 4_000_000))["image"])
    assert (sent.format, sent.size) == ("JPEG", NOISE.size)


def test_image_that_neither_format_holds_is_left_as_it_is():
    body = json.dumps({"image": b64(saved(NOISE.convert("F"), "TIFF"))}).encode()
    assert fitted(body, 4_000_000) == body


@pytest.mark.parametrize("body", [{"ref_audio": b64(wav())}, {"ref_audio": b64(wav()), "image": b64(png())}])
def test_request_that_shrinking_cannot_help_is_left_as_it_is(body):
    assert fitted(text := json.dumps(body).encode(), 1000) == text
