"""Requests that the engine alone gets wrong: a 200 with other content, or a 500 for a plain mistake."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import OpenAI
from PIL import Image

from omni_sm_serve import aws
from omni_sm_serve.protocol.limits import SAGEMAKER_BYTES
from tests.support.files import chat_about, hosted
from tests.support.media import (
    b64,
    cut_out,
    data_url,
    distance,
    frames_of,
    image_of,
    phone_photo,
    pixels,
    png,
    recording,
    saved,
    sound_of,
    wav,
)
from tests.support.sagemaker import local_sagemaker
from tests.support.servers import closing_of, error_of, remarks_of, wait_until
from tests.support.tiers import on

IMAGES, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
SYNC, JOBS = "/v1/videos/sync", "/v1/videos"
SPEECH, VOICES, AUDIO = "/v1/audio/speech", "/v1/audio/voices", "/v1/audio/generate"
SETTINGS = {"size": "96x64", "num_inference_steps": 2, "seed": 7}
BODY = {"prompt": "a red fox", **SETTINGS}
CLIP = BODY | {"num_frames": 5}
ASK = {"messages": chat_about(), **SETTINGS}


def chat_image(reply):
    assert reply.status_code == 200, reply.text
    return pixels(reply.json()["choices"][0]["message"]["content"][0]["image_url"]["url"])


def frames(reply):
    assert reply.status_code == 200, reply.text
    return frames_of(reply.content)


def sdk_for(client):
    return OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0)


@pytest.mark.newest
def test_image_other_spellings_give_the_same_picture(served):
    client = served("image")
    expected = image_of(client.invoke(IMAGES, BODY))
    for body in (
        BODY | {"size": "auto", "width": 96, "height": 64, "n": None, "response_format": None},
        {"prompt": "a red fox", "extra_body": SETTINGS},
        {"inputs": "a red fox", "parameters": {"width": 96, "height": 64, "num_inference_steps": 2, "seed": 7}},
    ):
        reply = client.invoke(IMAGES, body, attributes="strict=true")
        assert distance(expected, image_of(reply)) == 0
        assert (reply.json()["size"], remarks_of(reply)) == ("96x64", None)


@pytest.mark.newest
def test_image_ignored_fields_reach_the_caller_through_sagemaker(served):
    client, body = served("image"), BODY | {"steps": 9, "sample_rate": 8000}
    with local_sagemaker(client.url):
        assert aws.Client("image").invoke(IMAGES, body).ignored == ("steps", "sample_rate")
        assert aws.Client("image").invoke_stream(CHAT, ASK | {"temperature": 1}).ignored == ("temperature",)
    assert "'num_inference_steps'" in error_of(client.invoke(IMAGES, body, attributes="strict=true"), 400)
    earlier = {"messages": [{"role": "assistant", "content": chat_about(b64(png()))[0]["content"]}, *chat_about()]}
    assert remarks_of(client.invoke(CHAT, ASK | earlier)) == "ignored=messages.0"
    batch = client.invoke(f"{CHAT}/batch", ASK | {"messages": [chat_about()], "stream": True, "steps": 9})
    assert (batch.status_code, remarks_of(batch)) == (200, "ignored=stream+steps")
    assert client.invoke(CHAT, ASK | {"negative_prompt": ""}, attributes="strict=true").is_success
    assert remarks_of(client.invoke(CHAT, ASK | {"cfg_scale": 2})) == "ignored=true_cfg_scale"


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        (EDITS, BODY | {"image": b64(png())}, IMAGES),
        (CHAT, ASK | {"messages": chat_about(data_url(png()))}, "text alone"),
        *((route, BODY, IMAGES) for route in (SYNC, JOBS, "/v1/completions", "/v1/responses", SPEECH, AUDIO)),
        (IMAGES, BODY | {"size": "100x100"}, "96x96 would work"),
        (CHAT, ASK | {"size": "100x100"}, "96x96 would work"),
        (CHAT, {"messages": chat_about(), "extra_body": {"seed": 2**64}}, "64 bits"),
        (CHAT, {"messages": chat_about(), "extra_body": {"num_inference_steps": 20000}}, "OMNI_SM_MAX_STEPS"),
        (CHAT, ASK | {"num_inference_steps": "many"}, "whole number"),
        (CHAT, ASK | {"n": 65}, "OMNI_SM_MAX_OUTPUTS"),
        (CHAT, ASK | {"size": "8192x8192"}, "SM_VLLM_MAX_GENERATED_IMAGE_SIZE"),
        (IMAGES, BODY | {"size": "8000x16"}, "pos_embed_max_size"),
        (IMAGES, BODY | {"output_format": "gif"}, "png, jpeg or webp"),
        (IMAGES, BODY | {"response_format": "url"}, "output="),
        (IMAGES, BODY | {"n": 11, "prompt": 5}, "prompt: Input should be a valid string. n: Input should be less"),
        (CHAT, {"messages": "hello"}, "messages"),
        (CHAT, ASK | {"messages": chat_about(None)}, "has no URL"),
        (CHAT, ASK | {"modalities": 5}, "a list"),
        (IMAGES, BODY | {"generator_device": "banana"}, "cpu or cuda"),
        (f"{CHAT}/batch", ASK | {"messages": [chat_about()], "size": "+9000x9000"}, "WIDTHxHEIGHT"),
        (f"{CHAT}/batch", ASK | {"messages": [chat_about()] * 5, "n": 14}, "OMNI_SM_MAX_OUTPUTS"),
    ],
)
@pytest.mark.newest
def test_image_model_refuses_in_plain_words(served, route, body, said):
    message = error_of(served("image").invoke(route, body), 400)
    assert said in message
    assert not re.search(r"validation error|'loc'|<path>|\.py", message)


@pytest.mark.newest
def test_image_streams_are_read_by_openais_sdk(served):
    client = served("image")
    expected = image_of(client.invoke(IMAGES, BODY))
    with sdk_for(client) as sdk:
        (event,) = sdk.images.generate(prompt="a red fox", stream=True, extra_body=SETTINGS)
        first, last = sdk.chat.completions.create(model="", messages=chat_about(), stream=True, extra_body=SETTINGS)
    assert (event.type, event.size, last.choices[0].finish_reason) == ("image_generation.completed", "96x64", "stop")
    assert distance(expected, pixels(event.b64_json)) == 0
    assert distance(expected, pixels(first.choices[0].delta.content[0]["image_url"]["url"])) == 0


@pytest.mark.newest
def test_image_requests_for_two_survive_being_batched(served):
    client, body = served("image"), BODY | {"n": 2, "size": "256x256"}
    alone = client.invoke(IMAGES, body).json()["data"]
    with ThreadPoolExecutor(12) as pool:
        assert [reply.json().get("data") for reply in pool.map(client.invoke, [IMAGES] * 12, [body] * 12)] == [
            alone
        ] * 12


@pytest.mark.newest
def test_image_reply_over_sagemakers_limit_is_deflated(served):
    client = served("image")
    reply = client.invoke(IMAGES, BODY | {"size": "512x512", "n": 7, "num_inference_steps": 1})
    images = [pixels(item["b64_json"]) for item in reply.json()["data"]]
    assert len(reply.content) < sum(image.size for image in images) * 4 / 3 > SAGEMAKER_BYTES


@pytest.mark.newest
def test_image_schema_holds_what_fits_and_nothing_dangles(served):
    reply = served("image").invoke("/openapi.json")
    paths = reply.json()["paths"]
    posted = {path for path in paths if "post" in paths[path] and "/realtime/" not in path}  # 0.30 does not say
    assert posted <= {IMAGES, CHAT, f"{CHAT}/batch", "/ping"}
    for route in (IMAGES, CHAT):
        fields = paths[route]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        assert {"lora", "width", "stream", "num_inference_steps"} <= fields.keys() - {"temperature"}
    assert (
        set(re.findall(r'"#/components/schemas/([^"]+)"', reply.text)) == reply.json()["components"]["schemas"].keys()
    )


@pytest.mark.model("edit")
def test_edit_takes_an_image_by_any_means(served):
    client, image = served("edit"), png()
    expected = chat_image(client.invoke(CHAT, ASK | {"messages": chat_about(data_url(image))}))
    assert distance(expected, chat_image(client.invoke(CHAT, ASK))) > 0
    with hosted(image=image) as url:
        for form in (f"{url}/image", b64(image), data_url(image, "application/octet-stream")):
            assert distance(expected, chat_image(client.invoke(CHAT, ASK | {"messages": chat_about(form)}))) == 0
    for part in ({"type": "input_image", "image_url": b64(image)}, {"image": b64(image)}):
        messages = [{"role": "user", "content": [{"type": "input_text", "text": "a red fox"}, part]}]
        assert distance(expected, chat_image(client.invoke(CHAT, ASK | {"messages": messages}))) == 0


@pytest.mark.parametrize(
    "pair",
    [
        phone_photo,
        lambda: (cut_out((255, 0, 0)), cut_out((0, 0, 255))),
        *(
            lambda mode=mode: (saved(image := Image.open(io.BytesIO(png())).convert(mode)), saved(image.convert("RGB")))
            for mode in ("RGBA", "L", "P")
        ),
    ],
)
@pytest.mark.model("edit", "image-to-video")
def test_edit_and_video_of_a_file_as_saved_equal_those_of_a_clean_one(served, pair):
    edit, video, files = served("edit"), served("image-to-video"), pair()
    assert distance(*(image_of(edit.invoke(EDITS, data=BODY, files={"image": file})) for file in files)) == 0
    assert distance(*(frames(video.invoke(SYNC, CLIP | {"image_reference": b64(file)})) for file in files)) == 0


@pytest.mark.model("edit")
def test_edit_says_its_true_size_streams_and_refuses_what_it_cannot_use(served):
    client, body = served("edit"), BODY | {"image": b64(png(75, 101)), "size": None}
    reply = client.invoke(EDITS, body)
    height, width, _ = image_of(reply).shape
    assert reply.json()["size"] == f"{width}x{height}" != "75x101"
    with sdk_for(client) as sdk:
        (event,) = sdk.images.edit(image=png(), prompt="a red fox", stream=True, extra_body=SETTINGS)
    assert (event.type, pixels(event.b64_json).shape) == ("image_edit.completed", (64, 96, 3))
    assert "mask_image" in error_of(client.invoke(EDITS, body | {"mask": b64(png())}), 400)
    assert "cut off" in error_of(client.invoke(EDITS, body | {"image": b64(png()[:5000])}), 400)
    assert "would work" in error_of(client.invoke(EDITS, body | {"size": "4x4"}), 400)


@pytest.mark.newest
@pytest.mark.model("video")
def test_video_without_a_length_has_the_models_own_and_its_job_says_so(served):
    client = served("video")
    job = client.invoke(JOBS, BODY | {"size": "72x40", "fps": 16}).json()
    wait_until(lambda: client.invoke(f"{JOBS}/{job['id']}").json()["status"] == "completed", 120)
    assert (job["size"], job["seconds"]) == ("64x32", "5")
    assert frames(client.invoke(f"{JOBS}/{job['id']}/content")).shape == (81, 32, 64, 3)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"input_reference": b64(png())}, "text alone"),
        ({"num_outputs_per_prompt": 2}, "one request for each"),
        ({"num_frames": 2001}, "OMNI_SM_MAX_FRAMES"),
        ({"num_frames": None, "seconds": 600}, "OMNI_SM_MAX_FRAMES"),
        ({"width": 9000, "height": 9000, "size": None}, "SM_VLLM_MAX_GENERATED_IMAGE_SIZE"),
        ({"audio_reference": b64(wav())}, "text alone"),
        ({"flow_shift": 0}, "above 0"),
        ({"guidance_scale": 500}, "guidance_scale: Input should be less than or equal to 20"),
        ({"extra_params": {"sample_solver": "none"}}, "sample_solver"),
    ],
)
@pytest.mark.newest
@pytest.mark.model("video")
def test_video_model_refuses_in_plain_words(served, fields, said):
    assert said in error_of(served("video").invoke(SYNC, CLIP | fields), 400)


@pytest.mark.newest
@pytest.mark.model("video")
def test_video_socket_has_the_same_bounds_and_a_wrong_model_gets_a_usable_name(served):
    client = served("video")
    with client.socket("/v1/realtime/video") as websocket:
        websocket.send(json.dumps({"type": "session.start", **CLIP, "num_frames": 9999}))
        assert "OMNI_SM_MAX_FRAMES" in closing_of(websocket)[0][0]
    assert SYNC in error_of(client.invoke(CHAT, ASK), 400)
    lone = client.invoke(JOBS, CLIP | {"seconds": 4.0, "width": 32})
    assert (lone.json()["seconds"], remarks_of(lone)) == ("1", "ignored=width+seconds")
    name = client.get("/v1/models").json()["data"][0]["id"]
    assert name in client.invoke(SYNC, CLIP | {"model": "sora-2"}).json()["error"]["message"]
    assert client.invoke(SYNC, CLIP | {"model": name}).is_success


@pytest.mark.parametrize("fields", [{}, {"image": b64(png())}])
@pytest.mark.model("image-to-video")
def test_image_to_video_names_the_field_for_its_image(served, fields):
    assert "input_reference" in error_of(served("image-to-video").invoke(SYNC, CLIP | fields), 400)


@pytest.mark.model("image-to-video")
def test_image_to_video_takes_its_image_from_a_list_and_names_an_unguided_negative_prompt(served):
    client, image, clip = served("image-to-video"), b64(png()), CLIP | {"guidance_scale": 1}
    expected = frames(client.invoke(SYNC, clip | {"input_reference": image}))
    reply = client.invoke(SYNC, clip | {"input_references": [image], "negative_prompt": "blur"})
    assert (distance(expected, frames(reply)), remarks_of(reply)) == (0, "ignored=negative_prompt")
    assert distance(expected, frames(client.invoke(SYNC, data=clip, files={"image_reference": png()}))) == 0
    assert image_of(client.invoke(EDITS, BODY | {"image": image})).shape == (64, 96, 3)


@pytest.mark.model("klein")
def test_klein_names_the_negative_prompt_that_it_never_reads(served):
    client, body = served("klein"), BODY | {"guidance_scale": 4}
    reply = client.invoke(IMAGES, body | {"negative_prompt": "blur"})
    assert distance(image_of(client.invoke(IMAGES, body)), image_of(reply)) == 0
    assert remarks_of(reply) == "ignored=negative_prompt"


@pytest.mark.parametrize(
    ("model", "route", "body"),
    [
        on("speech", IMAGES, BODY),
        on("speech", AUDIO, {"input": "Hi."}),
        on("speech", CHAT, {"messages": chat_about()}),
        on("audio", IMAGES, BODY),
        on("audio", SPEECH, {"input": "Hi."}),
        on("speech", f"{CHAT}/batch", {"messages": [chat_about()]}),
        on("audio", f"{SPEECH}/batch", {"items": [{"input": "Hi."}]}),
    ],
)
def test_sound_models_name_their_own_route(served, model, route, body):
    assert f"Use {SPEECH if model == 'speech' else AUDIO}" in error_of(served(model).invoke(route, body), 400)


@pytest.mark.model("audio")
def test_sound_of_stable_audio_has_its_rate_in_chat_and_is_never_empty(served):
    client = served("audio")
    message = client.invoke(CHAT, {"messages": chat_about(), "num_inference_steps": 2}).json()["choices"][0]["message"]
    assert sound_of(base64.b64decode(message["audio"]["data"]))[0] == 44100
    assert "above 0" in error_of(client.invoke(AUDIO, {"input": "rain", "audio_length": 0}), 400)
    late = client.invoke(AUDIO, {"input": "rain", "audio_start": 1}, attributes="strict=true")
    assert "together with audio_length" in error_of(late, 400)


@pytest.mark.model("speech")
def test_sound_is_the_same_as_events_and_with_extra_body_or_bare_base64(served):
    client, body = served("speech"), {"input": "Hello.", "response_format": "pcm", "ref_text": "Hi."}
    expected = client.invoke(SPEECH, body | {"seed": 1, "ref_audio": data_url(wav(), "audio/wav")}).content
    reply = client.invoke(SPEECH, body | {"extra_body": {"seed": 1}, "ref_audio": b64(wav()), "stream_format": "sse"})
    delta, done = map(json.loads, re.findall(r"^data: (.*)", reply.text, re.MULTILINE))
    assert (reply.headers["content-type"], done["type"]) == ("text/event-stream", "speech.audio.done")
    assert base64.b64decode(delta["audio"]) == expected


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("webm", "libopus")])
@pytest.mark.model("speech")
def test_sound_from_a_phone_or_a_browser_is_stored_and_cloned(served, container, codec):
    client, sample = served("speech"), data_url(recording(container, codec), "audio/webm;codecs=opus")
    voice = {"name": container, "consent": "yes", "ref_text": "Hi."}
    assert client.invoke(VOICES, voice | {"audio_sample": sample}).is_success
    assert "too short" in error_of(client.invoke(VOICES, voice | {"audio_sample": b64(wav(0.3))}), 400)
    for choice in ({"voice": container}, {"ref_audio": sample, "ref_text": "Hi."}):  # the refusal has left the voice
        assert sound_of(client.invoke(SPEECH, {"input": "Hello.", **choice}).content)[1].std() > 0


@pytest.mark.model("speech")
def test_sound_voices_are_refused_with_the_reason(served):
    client, voice = served("speech"), {"name": "ben", "consent": "yes"}
    assert "too long" in error_of(client.invoke(VOICES, voice | {"audio_sample": b64(wav(45))}), 400)
    assert "audio_sample" in error_of(client.invoke(VOICES, voice), 400)
    assert "nobody" in error_of(client.invoke(f"{VOICES}/nobody", attributes="method=DELETE"), 404)
