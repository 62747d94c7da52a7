import asyncio
import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai import OpenAI
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartParser

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.request import forms
from omni_sm_serve.protocol import jsoncodec, media, multipart
from omni_sm_serve.protocol.routes import VIDEO
from omni_sm_serve.protocol.values import Blob
from tests.support.fake_engine import File
from tests.support.files import OWN_HOST, hosted
from tests.support.media import b64, data_url, png, wav
from tests.support.servers import error_of

SYNC, EDITS = "/v1/videos/sync", "/v1/images/edits"
SMALL, LARGE = png(8, 8), png(700, 700)
MP4 = b"\0\0\0\x18ftypisom" + bytes(1_000_000)


def test_json_becomes_multipart(client, engine):
    body = {"prompt": "海 🎉\r\n--x", "seed": 0, "generate_sound": False, "fps": None, "flow_shift": 1.5}
    client.invoke(SYNC, body | {"extra_params": {"a": [1, None], "b": "é"}})
    assert engine.last.fields == {
        "prompt": "海 🎉\r\n--x",
        "seed": "0",
        "generate_sound": "false",
        "flow_shift": "1.5",
        "extra_params": '{"a":[1,null],"b":"é"}',
    }


def test_inline_media_becomes_typed_file_parts(client, engine):
    client.invoke(EDITS, {"prompt": "x", "image": [data_url(SMALL), b64(LARGE)], "mask": b64(SMALL)})
    assert engine.last.parts[1:] == [
        ("image", File("image.png", "image/png", SMALL)),
        ("image", File("image.png", "image/png", LARGE)),
        ("mask_image", File("mask_image.png", "image/png", SMALL)),
    ]
    client.invoke("/v1/audio/voices", {"name": "a", "audio_sample": b64(wav()), "speaker_embedding": [0.5, 1]})
    assert engine.last.fields["audio_sample"] == File("audio_sample.wav", "audio/wav", wav())
    assert engine.last.fields["speaker_embedding"] == "[0.5,1]"


@pytest.mark.parametrize("data", [SMALL, LARGE, LARGE[:-1], LARGE[:-2]], ids=len)
@pytest.mark.parametrize(
    "encode", [base64.encodebytes, base64.urlsafe_b64encode, lambda d: base64.b64encode(d).rstrip(b"=")]
)
def test_base64_as_other_tools_write_it(data, encode):
    assert b"".join(media.to_upload("image", encode(data).decode()).chunks) == data


@pytest.mark.parametrize("text", ["cat.png", "data:image/png;base64,", "data:image/png;base64,A!AA", "QQ==QQ==", "A"])
def test_what_is_not_base64_is_refused(text):
    with pytest.raises(BadRequestError, match="data URL or base64"):
        media.to_upload("image", text)


@pytest.mark.parametrize("shift", range(3))
def test_large_base64_with_json_escapes_is_not_copied_and_reads_the_same(shift):
    data = bytes(3 * shift) + b"\xff" * 400_000 + LARGE
    text = "data:image/png;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n")
    value = jsoncodec.decode(json.dumps({"a": text}).replace("/", "\\/").encode())["a"]
    upload = media.to_upload("a", value)
    assert (type(value), upload.content_type, b"".join(upload.chunks)) == (Blob, "image/png", data)
    assert json.loads(b"".join(jsoncodec.encode(value))) == text


def test_codec_that_is_no_charset_is_not_used(client, engine):
    body = b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\n+2AA-\r\n--b--\r\n'
    for charset in ("utf-7", "punycode"):
        client.invoke(
            SYNC, content=body, headers={"Content-Type": f"multipart/form-data; boundary=b; charset={charset}"}
        )
        assert engine.seen.pop().fields == {"prompt": "+2AA-"}


def test_large_references_move_to_a_file_field(client, engine):
    def files(**body):
        assert client.invoke(SYNC, body).status_code == 200
        return [(name, part.content_type, part.data) for name, part in engine.last.parts]

    video = {"video_url": data_url(MP4, "video/mp4")}
    for reference in ({"image_url": data_url(LARGE)}, json.dumps([{"image_url": data_url(LARGE)}]), data_url(LARGE)):
        assert files(image_reference=reference) == [("input_reference", "image/png", LARGE)]
    assert files(video_reference=video) == [("input_reference", "video/mp4", MP4)]
    assert files(video_reference=[video, video]) == [("input_references", "video/mp4", MP4)] * 2
    client.invoke(SYNC, {"image_reference": data_url(SMALL)})
    assert json.loads(engine.last.fields["image_reference"]) == {"image_url": data_url(SMALL)}


def test_references_with_no_file_field_name_the_limit(start, engine):
    two_images = {"image_reference": [{"image_url": data_url(LARGE)}] * 2}
    client = start()
    for body in (two_images, {"audio_reference": {"audio_url": data_url(wav(30), "audio/wav")}}):
        assert "1 MiB" in error_of(client.invoke(SYNC, body), 413)
    engine.profile = EngineProfile(kind="diffusion", mixed_references=True)
    start().invoke(SYNC, two_images)
    assert [name for name, _ in engine.last.parts] == ["input_references"] * 2


def test_edit_images_keep_their_order_between_files_and_urls(start, engine):
    client = start(**OWN_HOST)
    with hosted(large=LARGE) as url:
        for body in ({"image": [b64(SMALL), f"{url}/large"]}, {"url": [data_url(SMALL), f"{url}/large"]}):
            client.invoke(EDITS, body)
            assert [(name, part.data) for name, part in engine.seen.pop().parts] == [("image", SMALL), ("image", LARGE)]


def test_ready_made_forms_arrive_intact(client, engine):
    awkward = b"\r\n--\r\n\x00\xff" * 100_000
    files = [("image[]", ("é 1.png", awkward, "image/png")), ("image[]", ("2.bin", b"", "application/x-thing"))]
    client.invoke(EDITS, data={"prompt": "海\n", "unknown": ["1", "2"], "size": ""}, files=files)
    assert engine.last.parts == [
        ("prompt", "海\n"),
        ("unknown", "1"),
        ("unknown", "2"),
        ("size", ""),
        ("image[]", File("é 1.png", "image/png", awkward)),
        ("image[]", File("2.bin", "application/x-thing", b"")),
    ]
    for kind in ("application/x-www-form-urlencoded", "multipart/form-data"):
        client.invoke(SYNC, content=b"prompt=a+dog%2C+%E6%B5%B7 b&seed=0", headers={"Content-Type": kind})
        assert engine.seen.pop().fields == {"prompt": "a dog, 海 b", "seed": "0"}


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_openai_sdk_spellings_are_translated(start, engine):
    client = start(SM_VLLM_ENABLE_LORA="true")
    with OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0) as sdk:
        sdk.images.edit(image=SMALL, mask=LARGE, prompt="x", extra_body={"lora": {"name": "ink", "scale": 0.5}})
        assert engine.last.fields["mask_image"].data == LARGE
        assert (engine.last.lora["name"], engine.last.lora["scale"]) == ("ink", 0.5)
        extra = {"shift": 2.5, "on": True, "sigmas": [1, 0.5], "deep": {"word": "007"}}
        sdk.videos.create(prompt="x", extra_body={"extra_params": extra, "lora": {"name": "oil"}})
        assert (json.loads(engine.last.fields["extra_params"]), engine.last.lora["name"]) == (extra, "oil")


def test_broken_forms_are_refused(client, engine):
    def send(content, kind="multipart/form-data; boundary=b"):
        return client.invoke(SYNC, content=content, headers={"Content-Type": kind})

    part = b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\nx\r\n'
    assert "closing boundary" in error_of(send(part), 400)
    error_of(send(part + b"--b--\r\n", "multipart/form-data; boundary=other"), 400)
    error_of(send(b"--", "text/plain"), 400)
    assert "no name" in error_of(send(b"--b\r\nA: b\r\n\r\nx\r\n--b--\r\n"), 400)
    assert "1,000" in error_of(send(part * 1001 + b"--b--\r\n"), 413)
    assert "1,000" in error_of(client.invoke(EDITS, {"url": [data_url(SMALL)] * 1001}), 413)
    assert "contradicts" in error_of(client.invoke(SYNC, data={"lora": "ink", "lora[name]": "oil"}), 400)
    assert "must hold" in error_of(client.invoke(SYNC, {"input_reference": [1]}), 400)
    assert engine.seen == []


def test_a_callers_text_cannot_add_a_part_header(client, engine):
    name = 'x"; filename="y\r\nContent-Type: evil\r\n\r\n\\'
    client.invoke(EDITS, {name: "value", "image": f"data:image/png\r\nX: y;base64,{b64(SMALL)}"})
    assert [type(part) for _, part in engine.last.parts] == [str, File]
    assert b"\r\nContent-Type: evil" not in engine.last.body
    assert b"\r\nx: y" not in engine.last.body.lower()


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3), max_leaves=6
)


@given(st.dictionaries(st.sampled_from(sorted(VIDEO.form.text)), values), st.lists(st.binary(min_size=1), max_size=3))
def test_json_survives_the_trip_to_the_engines_form_parser(body, files):
    fields = jsoncodec.decode(json.dumps(body | {"input_references": [b64(data) for data in files]}).encode())
    forms.normalize(fields, VIDEO.form)
    kind, chunks = multipart.write_multipart(forms.to_parts(fields, VIDEO.form))

    async def parse():
        async def stream():
            yield b"".join(chunks)

        form = await MultiPartParser(Headers({"content-type": kind.decode()}), stream()).parse()
        uploads = [await upload.read() for upload in form.getlist("input_references")]
        await form.close()
        return {name: text for name, text in form.items() if name != "input_references"}, uploads

    texts, uploads = asyncio.run(parse())
    assert uploads == files
    assert {name: text if isinstance(body[name], str) else json.loads(text) for name, text in texts.items()} == {
        name: value for name, value in body.items() if value is not None
    }


def test_file_parts_in_a_reference_field_become_its_data_urls(client, engine):
    reference = {"image_url": data_url(SMALL)}
    for count, expected in ((1, reference), (2, [reference] * 2)):
        assert client.invoke(SYNC, data={"prompt": "a"}, files=[("image_reference", SMALL)] * count).status_code == 200
        assert json.loads(engine.last.fields["image_reference"]) == expected


def test_a_file_id_is_refused_under_the_callers_name(client):
    reply = client.invoke(EDITS, {"prompt": "a", "images": [{"file_id": "file-1"}]})
    assert error_of(reply, 400).startswith("images has a file_id")
