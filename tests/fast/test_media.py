"""Input files as people have them. The real tier shows that the model then gives the same result."""

import base64
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageCms
from starlette.requests import Request

from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.gateway.request.media import images
from omni_sm_serve.protocol import limits
from tests.support.fake_engine import KNOWN
from tests.support.files import OWN_HOST, chat_about, hosted
from tests.support.media import b64, cut_out, data_url, phone_photo, png, recording, saved, sound_of, wav
from tests.support.servers import error_of, wait_until

EDITS, CHAT, SYNC = "/v1/images/edits", "/v1/chat/completions", "/v1/videos/sync"
SPEECH, VOICES = "/v1/audio/speech", "/v1/audio/voices"
ALL_ROUND = replace(KNOWN, abilities=Abilities(("audio", "image", "video"), uses_alpha=False))


@pytest.fixture(autouse=True)
def known_engine(engine):
    engine.profile = ALL_ROUND


def values(data):
    return np.asarray(Image.open(io.BytesIO(data))).tolist()


def passed_on(client, engine, data, name="image"):
    assert client.invoke(EDITS, {"prompt": "a", "image": b64(png()), name: b64(data)}).status_code == 200
    return engine.last.fields[name].data


def swapped_primaries():
    """sRGB's profile under another name, with red and blue exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"#XYZ").replace(b"bXYZ", b"rXYZ").replace(b"#XYZ", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "wide".encode("utf-16-be"))


@pytest.mark.parametrize(
    ("file", "pixel"),
    [
        (lambda: saved(Image.new("I;16", (1, 1), 100 * 257)), [100] * 3),
        (lambda: saved(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF"), [255, 0, 0]),
        (lambda: saved(Image.new("LA", (1, 1), (0, 0))), [255] * 3),
        (lambda: saved(Image.new("F", (1, 1), 0.5), "TIFF"), [128] * 3),
        (lambda: saved(Image.new("L", (1, 1), 7), exif=b"Exif\0\0nonsense"), [7] * 3),
        (lambda: saved(Image.new("1", (1, 1), 1)), [255] * 3),
        (lambda: saved(Image.new("RGB", (1, 1), (1, 2, 3)), transparency=(1, 2, 3)), [255] * 3),
        (lambda: saved(Image.new("P", (1, 1)), "GIF", transparency=0), [255] * 3),
        (lambda: saved(Image.new("RGB", (1, 1), (255, 0, 0)), icc_profile=swapped_primaries()), [0, 0, 255]),
    ],
)
def test_every_mode_becomes_srgb(client, engine, file, pixel):
    assert values(passed_on(client, engine, file())) == [[pixel]]


def test_file_that_needs_nothing_is_untouched(client, engine):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for kind in ("PNG", "JPEG", "WEBP"):
        file = saved(Image.open(io.BytesIO(png())), kind, icc_profile=srgb)
        assert passed_on(client, engine, file) == file


def test_masks_and_models_that_use_it_keep_their_alpha(start, engine):
    file, (sideways, upright) = cut_out((9, 9, 9)), phone_photo()
    assert passed_on(client := start(), engine, file, "mask_image") == file
    assert values(passed_on(client, engine, sideways, "mask_image")) == values(upright)
    engine.profile = replace(KNOWN, abilities=Abilities(("image",), uses_alpha=True))
    assert passed_on(start(), engine, file) == file


@pytest.mark.parametrize("wanted", [{"shrinks_above": 1}, {"size": (64, 32), "fit": "resize"}], ids=["large", "fitted"])
def test_white_mask_that_is_scaled_keeps_the_white_under_its_hole(wanted):
    mask = Image.new("RGBA", (2000, 1500), "white")
    mask.paste((255, 255, 255, 0), (0, 0, 1000, 1500))
    scaled = Image.open(io.BytesIO(images.cleaned(saved(mask), "mask", images.Wanted(False, **wanted), is_mask=True)))
    assert scaled.width < mask.width
    assert {colour for _, colour in scaled.getcolors()} == {(255, 255, 255, 0), (255,) * 4}


def test_unknown_engine_gets_upright_photos_and_all_else_as_it_came(start, engine):
    engine.profile, (sideways, upright) = None, phone_photo()
    assert values(passed_on(client := start(), engine, sideways)) == values(upright)
    assert passed_on(client, engine, png()[:999]) == png()[:999]


@pytest.mark.parametrize(
    ("file", "said"),
    [
        (lambda: phone_photo()[0][:-2000], "cut off"),
        (lambda: b"\0\0\0\x18ftypheic" + bytes(99), "HEIC"),
        (wav, "audio/wav"),
        (lambda: saved(Image.new("RGB", (9, 9)), "EPS"), "its type is unknown"),
    ],
)
def test_file_that_does_not_decode_is_refused_with_the_cause(client, engine, file, said):
    assert said in error_of(client.invoke(CHAT, {"messages": chat_about(b64(file()))}), 400)
    assert not engine.seen


def test_pixels_are_counted_before_they_are_decoded(client):
    for side in (8001, 20_000):
        file = saved(Image.new("1", (side, side)))
        assert f"{limits.IMAGE_PIXELS:,}" in error_of(client.invoke(EDITS, {"image": b64(file)}), 413)


@pytest.mark.parametrize(
    "written",
    [
        b64,
        lambda data: base64.encodebytes(data).decode(),
        lambda data: "data:audio/wav;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
        lambda data: data_url(data, "video/webm;codecs=opus"),
    ],
)
def test_clip_reaches_the_engine_as_a_plain_data_url(start, engine, written):
    engine.profile = replace(ALL_ROUND, kind="autoregressive")
    start().invoke(f"{SPEECH}/batch", {"items": [{"input": "Hi.", "ref_audio": written(wav())}]})
    assert engine.last.fields["ref_audio"] == data_url(wav(), "audio/wav")


def test_voice_sample_becomes_a_wav_with_the_same_sound(client, engine):
    client.invoke(VOICES, {"audio_sample": b64(recording("ipod", "alac"))})
    rate, samples = sound_of(engine.last.fields["audio_sample"].data)
    assert (rate, samples.tolist()) == (48000, sound_of(recording("wav", "pcm_s16le"))[1].tolist())


def test_playlist_and_noise_are_no_recordings(client):
    for file in (b"ffconcat version 1.0\nfile a.wav\n", png(), wav()[:20]):
        assert "no audio" in error_of(client.invoke(SPEECH, {"ref_audio": b64(file)}), 400)
    assert "no video" in error_of(client.invoke(SYNC, {"video_reference": b64(wav())}), 400)


def test_urls_obey_the_host_guard_and_the_size_limit(start, engine):
    with hosted(image=png(), large=png(400, 400), near="/image", loop="/loop", away="http://localhost:1/") as url:
        client = start(SM_VLLM_ALLOWED_MEDIA_DOMAINS="127.0.0.1", OMNI_SM_MAX_BODY_MB="0.1")

        def edit(name, client=client):
            return client.invoke(EDITS, {"image": f"{url}/{name}?signature=secret"})

        assert (edit("near").status_code, engine.last.fields["image"].data) == (200, png())
        assert "OMNI_SM_MAX_BODY_MB" in error_of(edit("large"), 413)
        assert "SM_VLLM_ALLOWED_MEDIA_DOMAINS" in error_of(edit("away"), 403)
        assert "redirects" in error_of(edit("loop"), 400)
        assert error_of(edit("absent"), 400) == "The URL in image answered 404."
        assert "307" in error_of(edit("near", start(VLLM_MEDIA_URL_ALLOW_REDIRECTS="0", **OWN_HOST)), 400)
    assert "cannot be fetched" in error_of(edit("image"), 400)


def test_reference_over_a_parts_limit_is_sent_inline_where_the_plugin_has_lifted_that(start, engine, monkeypatch):
    monkeypatch.setitem(Request.form.__kwdefaults__, "max_part_size", 2**30)  # as the plugin does in the engine
    with hosted(sound=wav(30)) as url:
        body = {"audio_reference": f"{url}/sound"}
        assert "OMNI_SM_GUARD_STAGES" in error_of(start(**OWN_HOST).invoke(SYNC, body), 413)
        engine.profile = replace(engine.profile, takes_large_parts=True)
        assert start(**OWN_HOST).invoke(SYNC, body).status_code == 200
    assert json.loads(engine.last.fields["audio_reference"]) == {"audio_url": data_url(wav(30), "audio/wav")}


def photo(width, height, orientation=1):
    """Returns a JPEG whose stored left half is white."""
    image = Image.new("RGB", (width, height))
    image.paste("white", (0, 0, width // 2, height))
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(buffer := io.BytesIO(), "JPEG", exif=exif)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("stored", "size", "expected"),
    [
        ((8000, 6000), "64x64", (1774, 1330)),
        ((8000, 6000, 6), "64x64", (1330, 1774)),
        ((8000, 6000), "2040x2040", (2720, 2040)),
        ((8000, 6000), None, (1774, 1330)),
        ((2000, 1500), "64x64", (2000, 1500)),
        ((2000, 1500), None, (2000, 1500)),
    ],
)
def test_large_photo_reaches_the_engine_at_the_size_that_it_has_a_use_for(start, engine, stored, size, expected):
    engine.profile = replace(ALL_ROUND, abilities=replace(ALL_ROUND.abilities, max_pixels=7680 * 4320))
    assert start().invoke(EDITS, {"image": b64(photo(*stored)), "size": size}).status_code == 200
    image = Image.open(io.BytesIO(engine.last.fields["image"].data))
    assert (image.size, image.getpixel((5, 5))[0] > 250, image.getpixel((-5, -5))[0] < 5) == (expected, True, True)


def test_small_image_passes_large_ones(client, monkeypatch):
    held, cleaned, large = threading.Event(), images.cleaned, photo(4000, 3000)
    waiting = []

    def slowly_if_large(data, *arguments, **options):
        if data == large:
            waiting.append(data)
            held.wait(30)
        return cleaned(data, *arguments, **options)

    monkeypatch.setattr(images, "cleaned", slowly_if_large)
    with ThreadPoolExecutor(4) as pool:
        slow = [pool.submit(client.invoke, EDITS, {"image": b64(large), "size": "64x64"}) for _ in range(4)]
        wait_until(lambda: len(waiting) == 2)
        assert client.invoke(EDITS, {"image": b64(png())}, timeout=10).status_code == 200
        held.set()
    assert {reply.result().status_code for reply in slow} == {200}


def test_allowed_local_image_is_sent_inline_to_chat(client, engine, model_dir):
    (model_dir / "a b.png").write_bytes(png())
    client.invoke(CHAT, {"messages": chat_about((model_dir / "a b.png").as_uri())})
    assert engine.last.fields["messages"] == chat_about(data_url(png()))
