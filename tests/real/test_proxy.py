"""OpenAI's SDK, unchanged, through the proxy and the local SageMaker; and `batch` the same way."""

import asyncio
import base64
import contextlib
import json
import subprocess
import sys

import openai
import pytest
from websockets.asyncio.client import connect

from omni_sm_serve import aws
from omni_sm_serve.aws import features
from tests.support.media import frames_of, pixels, sound_of, wav
from tests.support.sagemaker import local_s3, local_sagemaker, skip_without

COMMAND = [sys.executable, "-m", "omni_sm_serve"]
SMALL = {"num_inference_steps": 2, "seed": 1}


@pytest.fixture
def sdk_for(served):
    with contextlib.ExitStack() as stack:

        def sdk_for(model):
            stack.enter_context(local_sagemaker(served(model).url))
            command = [*COMMAND, "proxy", model, "--port", "0"]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.terminate)
            url, _, key = process.stdout.readline().split()[1].partition("#key=")
            return stack.enter_context(openai.OpenAI(base_url=f"{url}v1", api_key=key))

        yield sdk_for


def test_images_and_their_stream(sdk_for):
    images, request = sdk_for("image").images, {"prompt": "a kite", "size": "96x64", "extra_body": SMALL}
    whole = images.generate(**request).data[0].b64_json
    assert pixels(whole).shape == (64, 96, 3)
    assert [event.b64_json for event in images.generate(**request, stream=True)] == [whole]
    with pytest.raises(openai.NotFoundError, match="Unknown"):
        images.generate(**request, model="inc")


def test_model_is_retrieved_by_an_id_that_is_a_path(sdk_for):
    models = sdk_for("image").models
    base = models.list().data[0].id
    assert (base[0], models.retrieve(base).id, models.retrieve("ink").parent) == ("/", base, base)


@pytest.mark.filterwarnings("ignore:The Sora API")
@pytest.mark.model("video")
def test_video_job(sdk_for):
    videos = sdk_for("video").videos
    job = videos.create_and_poll(prompt="waves", size="96x64", extra_body=SMALL | {"num_frames": 9})
    assert frames_of(videos.download_content(job.id).content).shape == (9, 64, 96, 3)
    assert job.id in [video.id for video in videos.list().data]
    assert videos.delete(job.id).deleted


@pytest.mark.model("tts-base")
def test_voices_and_speech(sdk_for):
    sdk = sdk_for("tts-base")
    sdk.audio.voices.create(name="proxied", consent="c", audio_sample=("a.wav", wav(2)), extra_body={"ref_text": "Hi."})
    request = {"model": sdk.models.list().data[0].id, "input": "Hello.", "voice": "proxied", "extra_body": {"seed": 1}}
    assert len(sound_of(sdk.audio.speech.create(**request, response_format="wav").content)[1]) > 2400
    assert sdk.audio.speech.create(**request).response.headers["content-type"] == "audio/mpeg"
    streaming = sdk.audio.speech.with_streaming_response
    with streaming.create(**request, response_format="pcm", stream_format="sse") as reply:
        events = [json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data: {")]
    assert (len(base64.b64decode(events[0]["audio"])) > 0, events[-1]["type"]) == (True, "speech.audio.done")
    assert sdk.delete("/audio/voices/proxied", cast_to=object)["success"]


@pytest.mark.model("tts")
def test_speech_socket_is_interrupted_and_then_speaks_as_it_does_to_the_async_client(sdk_for):
    skip_without(features.BIDIRECTIONAL)
    sdk, config = sdk_for("tts"), {"voice": "ryan", "seed": 1, "response_format": "pcm", "stream_audio": True}

    async def hear_until(socket, last):
        frames = []
        while isinstance(frame := await socket.recv(), bytes) or json.loads(frame)["type"] not in (last, "error"):
            frames.append(frame)
        assert json.loads(frame)["type"] == last
        return b"".join(frame for frame in frames if isinstance(frame, bytes))

    async def main():
        url = f"{sdk.base_url}audio/speech/stream".replace("http", "ws")
        async with connect(url, additional_headers={"Authorization": f"Bearer {sdk.api_key}"}, proxy=None) as socket:
            await socket.send(json.dumps({"type": "session.config", **config}))
            await socket.send(json.dumps({"type": "input.text", "text": "This goes on. " * 50}))
            await hear_until(socket, "audio.start")
            await socket.send('{"type": "input.cancel"}')
            await hear_until(socket, "input.cancelled")
            await socket.send('{"type": "input.text", "text": "Hello."}')
            await socket.send('{"type": "input.done"}')
            heard = await hear_until(socket, "session.done")
        result = await aws.AsyncClient("tts").converse("/v1/audio/speech/stream", {"input": "Hello.", **config})
        assert len(heard) == sound_of(result.media[0].data)[1].nbytes > 0

    asyncio.run(main())


@pytest.mark.model("omni")
def test_chat_and_its_stream(sdk_for):
    sdk = sdk_for("omni")
    request = {"model": sdk.models.list().data[0].id, "messages": [{"role": "user", "content": "Hi"}]}
    request |= {"max_tokens": 6, "temperature": 0, "modalities": ["text"]}
    pieces = [chunk.choices[0].delta.content or "" for chunk in sdk.chat.completions.create(**request, stream=True)]
    assert "".join(pieces) == sdk.chat.completions.create(**request).choices[0].message.content != ""


def test_batch_on_an_async_endpoint(served, tmp_path):
    bodies = [{"prompt": "a kite", "size": "96x64", **SMALL, "seed": seed} for seed in range(6)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, [*bodies, {"size": "big"}])))
    with local_s3(), local_sagemaker(served("image").url):
        command = [*COMMAND, "batch", "image", "/v1/images/generations", "in.jsonl", "--out", "out", "--mode", "async"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:35]) == (1, "Line 7: The container answered 400:")
    assert len({file.read_bytes() for file in tmp_path.glob("out/*.png")}) == 6
