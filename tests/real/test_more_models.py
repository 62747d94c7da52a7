"""The ordinary inputs of VACE, ERNIE, Z-Image and BAGEL, to which the engine alone gives a wrong 200 or a 500."""

import io
import json

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.media import b64, data_url, distance, frames_of, image_of, mp4, pixels, png, saved
from tests.support.servers import Client, error_of, remarks_of

pytestmark = pytest.mark.tier("full")

IMAGES, EDITS, CHAT, SYNC = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions", "/v1/videos/sync"
FOX = {"prompt": "a fox", "size": "64x64", "num_inference_steps": 4, "seed": 1}
WAVES = {"prompt": "waves", "size": "64x48", "num_inference_steps": 2, "seed": 1}
SOURCE = data_url(mp4(9, 32, 24), "video/mp4")
LEFT = np.repeat([[255] * 16 + [0] * 16], 24, 0).astype(np.uint8)


def video(client, **fields):
    reply = client.invoke(SYNC, WAVES | fields)
    assert reply.status_code == 200, reply.text
    return frames_of(reply.content)


def chat(client, *images, **fields):
    """The images of a strict chat about a fox, and the reply's attributes."""
    parts = [{"type": "text", "text": "a fox"}, *({"type": "image_url", "image_url": {"url": url}} for url in images)]
    reply = client.invoke(CHAT, {"messages": [{"role": "user", "content": parts}], **fields}, attributes="strict=true")
    assert reply.status_code == 200, reply.text
    contents = [choice["message"]["content"] for choice in reply.json()["choices"]]
    made = [pixels(part["image_url"]["url"]) for content in contents if isinstance(content, list) for part in content]
    return made, remarks_of(reply)


def timing(client, **fields):
    """A video's frames and rate, and the reply's attributes."""
    reply = client.invoke(SYNC, WAVES | fields)
    assert reply.status_code == 200, reply.text
    with av.open(io.BytesIO(reply.content)) as file:
        return len(frames_of(reply.content)), file.streams.video[0].average_rate, remarks_of(reply)


def gif(frames):
    first, *rest = map(Image.fromarray, frames)
    return b64(saved(first, "GIF", save_all=True, append_images=rest, duration=100))


@pytest.mark.model("vace")
def test_vace_takes_a_source_by_any_field_and_keeps_its_length(served):
    client = served("vace")
    reply = client.invoke(SYNC, WAVES | {"video_reference": SOURCE})
    made = frames_of(reply.content)
    assert (made.shape, remarks_of(reply)) == ((9, 48, 64, 3), "num_frames=9")
    for name, value in {"input_reference": SOURCE, "input_references": [SOURCE]}.items():
        assert np.array_equal(video(client, **{name: value}), made)
    assert distance(video(client, video_reference=data_url(mp4(9, 32, 24, seed=1), "video/mp4")), made) > 0
    assert video(client, video_reference=SOURCE, num_frames=13, size=None).shape == (13, 16, 32, 3)
    assert timing(client, video_reference=b64(mp4(17, rate=8)), seconds=2) == (17, 8, "num_frames=17")
    assert timing(client, video_reference=b64(mp4(5, rate=30)), num_frames=9) == (9, 30, None)
    as_part = client.invoke(SYNC, data=WAVES, files={"video_reference": mp4(9, 32, 24)})
    assert np.array_equal(frames_of(as_part.content), made)


@pytest.mark.model("vace")
def test_vace_reads_every_frame_of_an_animated_gif(served):
    client, moving = served("vace"), [np.roll(LEFT, 4 * step, 1) for step in range(5)]
    as_video = b64(mp4([np.dstack([frame] * 3) for frame in moving]))
    masked = [video(client, video_reference=SOURCE, mask=mask) for mask in (gif(moving), as_video)]
    assert np.array_equal(*masked)
    made = video(client, input_reference=gif(moving))
    assert len(made) == 5
    assert np.array_equal(video(client, video_reference=gif(moving)), made)
    assert distance(video(client, video_reference=gif([moving[0], *moving[:0:-1]])), made) > 0


def test_a_default_length_and_rate_are_rounded_reported_and_give_way_to_a_source(launch):
    defaults = json.dumps({"0": {"num_frames": 8, "fps": "8", "true_cfg_scale": 2}})
    with launch("vace", SM_VLLM_DEFAULT_SAMPLING_PARAMS=defaults) as server, Client(server.url) as client:
        server.wait_until_ready(550)
        assert timing(client) == (9, 8, "num_frames=9")
        assert timing(client, video_reference=b64(mp4(12))) == (13, 16, "num_frames=13")


@pytest.mark.model("vace")
def test_vace_takes_references_a_source_and_a_mask_alone_and_together(served):
    client, images = served("vace"), [data_url(png(40, 56, seed)) for seed in (1, 2)]
    mask, moving_mask = b64(saved(Image.fromarray(LEFT))), b64(mp4([np.dstack([LEFT] * 3)] * 9))
    cases = [
        {"num_frames": 9},
        {"num_frames": 9, "input_reference": images[0]},
        {"num_frames": 9, "input_references": images},
        {"video_reference": SOURCE},
        {"video_reference": SOURCE, "mask": mask},
        {"video_reference": SOURCE, "image_reference": images},
        {"video_reference": SOURCE, "image_reference": images, "mask": mask},
    ]
    made = [video(client, **fields) for fields in cases]
    assert ({frames.shape for frames in made}, len({frames.tobytes() for frames in made})) == ({(9, 48, 64, 3)}, 7)
    assert np.array_equal(video(client, num_frames=9, image_reference=images), made[2])
    assert np.array_equal(video(client, video_reference=SOURCE, mask=moving_mask), made[4])
    assert "needs a source" in error_of(client.invoke(SYNC, WAVES | {"mask": mask}), 400)
    reply = client.invoke(SYNC, WAVES | {"num_frames": 6, "size": "70x48", "flow_shift": 9})
    assert remarks_of(reply) == "ignored=flow_shift;num_frames=5;size=64x48"
    remarks = timing(client, num_frames=1, true_cfg_scale=2, boundary_ratio=0.5)[2]
    assert remarks == "ignored=true_cfg_scale+boundary_ratio"


@pytest.mark.model("ernie")
def test_ernie_repeats_for_a_seed_reads_a_negative_prompt_and_names_its_least_size(served):
    client, guided = served("ernie"), FOX | {"guidance_scale": 4}
    assert np.array_equal(image_of(client.invoke(IMAGES, FOX)), image_of(client.invoke(IMAGES, FOX)))
    assert distance(*(image_of(client.invoke(IMAGES, guided | own)) for own in ({}, {"negative_prompt": "blur"}))) > 0
    assert client.invoke(IMAGES, FOX | {"negative_prompt": "blur"}).json()["ignored_fields"] == ["negative_prompt"]
    assert "16x16 would work" in error_of(client.invoke(IMAGES, FOX | {"size": "8x8"}), 400)
    assert chat(client, size="70x50", num_inference_steps=2)[1] == "size=64x48"
    ask = {"messages": [{"role": "user", "content": "a fox"}], "width": 8}
    assert "16 would work" in error_of(client.invoke(CHAT, ask), 400)


def test_defaults_of_a_distilled_model_and_the_users_own_hold_on_generations_and_chat(launch):
    settings = {
        "SM_VLLM_SERVED_MODEL_NAME": "baidu/ERNIE-Image-Turbo",
        "SM_VLLM_DEFAULT_SAMPLING_PARAMS": json.dumps({"0": {"guidance_scale": 3, "width": 64, "height": 32}}),
    }
    with launch("ernie", **settings) as server, Client(server.url) as client:
        server.wait_until_ready(550)
        stated = {"prompt": "a fox", "seed": 1, "num_inference_steps": 8, "guidance_scale": 3, "size": "64x32"}
        expected = image_of(client.invoke(IMAGES, stated))
        assert np.array_equal(image_of(client.invoke(IMAGES, {"prompt": "a fox", "seed": 1})), expected)
        assert np.array_equal(chat(client, seed=1)[0], [expected])
        assert chat(client, width=32)[0][0].shape == (32, 32, 3)
        assert distance(image_of(client.invoke(IMAGES, stated | {"num_inference_steps": 9})), expected) > 0
        assert '"sampling_defaults":{"num_inference_steps":8' in server.log.read_text()


@pytest.mark.model("z-image")
def test_z_image_edits_a_photo_of_any_size_and_refuses_a_second(served):
    client, edit = served("z-image"), FOX | {"size": None, "images": [{"image_url": data_url(png(120, 88))}]}
    reply = client.invoke(EDITS, edit)
    assert (image_of(reply).shape, reply.json()["size"]) == ((80, 112, 3), "112x80")
    assert chat(client, data_url(png(120, 88)), num_inference_steps=2)[0][0].shape == (80, 112, 3)
    wide = np.asarray(pixels(b64(png(128, 64))), np.uint8)
    whole, middle = (saved(Image.fromarray(part)) for part in (wide, wide[:, 32:96]))
    assert np.array_equal(*(image_of(client.invoke(EDITS, FOX | {"image": b64(file)})) for file in (whole, middle)))
    parts = [{"type": "text", "text": "a fox"}, *[{"type": "image_url", "image_url": {"url": data_url(png())}}] * 2]
    assert "reads 1 input image" in error_of(
        client.invoke(CHAT, {"messages": [{"role": "user", "content": parts}]}), 400
    )


@pytest.mark.model("bagel")
def test_bagel_makes_n_images_gives_an_edit_its_size_and_refuses_a_mask(served):
    client, body = served("bagel"), FOX | {"num_inference_steps": 2}
    first, second = (pixels(item["b64_json"]) for item in client.invoke(IMAGES, body | {"n": 2}).json()["data"])
    assert np.array_equal(second, image_of(client.invoke(IMAGES, body | {"seed": 2})))
    assert distance(first, second) > 0
    edit = body | {"image": b64(png(64, 64)), "size": "320x256"}
    assert image_of(client.invoke(EDITS, edit)).shape == (256, 320, 3)
    assert "would ignore mask" in error_of(client.invoke(EDITS, edit | {"mask": b64(png())}), 400)
    for asked in ("64x32", "330x250"):  # 0.28 scales these up
        reply = client.invoke(EDITS, edit | {"size": asked})
        made = "{1}x{0}".format(*image_of(reply).shape)
        assert remarks_of(reply) == (None if made == asked else f"size={made}")
    assert "16x16 would work" in error_of(client.invoke(IMAGES, body | {"size": "8x8"}), 400)


@pytest.mark.model("bagel")
def test_bagels_chat_makes_n_images_and_gives_an_edit_its_size(served):
    client, settings = served("bagel"), {"size": "64x64", "num_inference_steps": 2, "modalities": ["image"]}
    (first, second), _ = chat(client, **settings, n=2, seed=1)
    assert np.array_equal(chat(client, **settings, seed=2)[0], [second])
    assert distance(first, second) > 0
    assert distance(*chat(client, size="64x64", num_inference_steps=2, num_outputs_per_prompt=2)[0]) > 0
    (edited,), remarks = chat(client, data_url(png(64, 64)), **settings | {"size": "320x256"})
    assert (edited.shape, remarks) == ((256, 320, 3), None)
