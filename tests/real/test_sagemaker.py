"""Six cases end to end: AWS's own clients, `local`, `serve` and the real engine.

--aws-endpoint aims them at a real endpoint instead. docs/local-sagemaker.md has the commands.
"""

import contextlib
import json
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import boto3
import pytest

from tests.support.media import distance, frames_of, pixels, sound_of
from tests.support.sagemaker import BUCKET, Duplex, local_s3, local_sagemaker, outcome, runtime_client

HERE = Path(__file__)
SPEECH = {"input": "Hello, how are you?", "voice": "vivian"}


@dataclass
class Endpoint:
    name: str
    bucket: str
    size: str
    steps: int
    adapter: str

    def invoke(self, route, body):
        return runtime_client().invoke_endpoint(**self._call(route), Body=json.dumps(body))

    def invoke_async(self, route, body):
        """Returns the object that the result became in S3."""
        s3, key = boto3.client("s3"), f"requests/{uuid.uuid4()}.json"
        s3.put_object(Bucket=self.bucket, Key=key, Body=json.dumps(body))
        accepted = runtime_client().invoke_endpoint_async(
            **self._call(route), InputLocation=f"s3://{self.bucket}/{key}"
        )
        kind, found = outcome(s3, accepted, 500)
        assert kind == "output", found["Body"].read()
        return found

    def _call(self, route):
        return {"EndpointName": self.name, "ContentType": "application/json", "CustomAttributes": f"route={route}"}


@pytest.fixture
def endpoint(request):
    """The endpoint of the kind that the case `needs`."""
    name, bucket, adapter = (request.config.getoption(f"--aws-{word}") for word in ("endpoint", "bucket", "adapter"))
    model, mode = request.param
    if name:
        check_selection(request.session.items, bucket, adapter)
        request.getfixturevalue("own_aws_account")
        yield Endpoint(name, bucket, "512x512" if model == "image" else "480x320", 4, adapter)
        return
    client = request.getfixturevalue("served")("tts" if model == "speech" else model)
    with local_s3() if mode == "async" else contextlib.nullcontext(), local_sagemaker(client.url):
        yield Endpoint(model, BUCKET, "96x64", 2, "ink")


def needs(model, mode):
    engine = pytest.mark.model("tts" if model == "speech" else model)
    case = pytest.param((model, mode), id=f"{model}-{mode}", marks=engine)
    return pytest.mark.parametrize("endpoint", [case], indirect=True)


def check_selection(items, bucket, adapter):
    """A real endpoint has one model and one mode. Stops the run before any call if the cases do not fit it."""
    kinds = {item.callspec.params["endpoint"] for item in items if item.path == HERE and hasattr(item, "callspec")}
    if len(kinds) > 1:
        choices = ", ".join(sorted("-".join(kind) for kind in kinds))
        pytest.exit(f"--aws-endpoint is one endpoint. Choose its cases with -k and one of: {choices}", 4)
    ((model, mode),) = kinds
    if mode == "async" and not bucket:
        pytest.exit("An async case needs --aws-bucket.", 4)
    if model == "image" and not adapter:
        pytest.exit("The LoRA case needs --aws-adapter.", 4)


def check_speech(wav):
    rate, samples = sound_of(wav)
    assert len(samples) > rate / 10
    assert samples.std() > 0


@needs("speech", "realtime")
def test_tts_realtime(endpoint):
    reply = endpoint.invoke("/v1/audio/speech", SPEECH)
    assert reply["ContentType"] == "audio/wav"
    check_speech(reply["Body"].read())


@needs("speech", "async")
def test_tts_async(endpoint):
    check_speech(endpoint.invoke_async("/v1/audio/speech", SPEECH)["Body"].read())


@needs("speech", "realtime")
def test_bidi_speech_stream(endpoint):
    events, audio = [], b""
    with Duplex(120) as aws:
        stream = aws.open("v1/audio/speech/stream", endpoint=endpoint.name)
        for message in (
            {"type": "session.config", "voice": SPEECH["voice"]},
            {"type": "input.text", "text": SPEECH["input"]},
            {"type": "input.done"},
        ):
            aws.send(stream, json.dumps(message).encode())  # without DataType, a binary frame
        while "session.done" not in events:
            part = aws.receive(stream)
            if part.data_type == "UTF8":
                events.append(json.loads(part.bytes_)["type"])
                assert events[-1] != "error", part.bytes_
            else:
                audio += part.bytes_
    assert events[0] == "audio.start"
    assert len(audio) > 2000


@needs("speech", "realtime")
def test_bidi_default_path_rejected(endpoint):
    with Duplex(120) as aws:
        stream = aws.open(endpoint=endpoint.name)
        with pytest.raises(aws.models.ModelStreamError, match="ModelInvocationPath"):
            aws.receive(stream)


@needs("image", "realtime")
def test_peft_lora(endpoint):
    body = {"prompt": "a red fox", "size": endpoint.size, "num_inference_steps": endpoint.steps, "seed": 7}
    base, adapted, base_again = (
        pixels(json.load(endpoint.invoke("/v1/images/generations", body | choice)["Body"])["data"][0]["b64_json"])
        for choice in ({}, {"lora": endpoint.adapter}, {})
    )
    assert distance(base, adapted) > 1 > distance(base, base_again)


@needs("video", "async")
def test_video_async(endpoint):
    body = {"prompt": "waves", "size": endpoint.size, "num_frames": 17, "num_inference_steps": endpoint.steps}
    frames, height, width, _ = frames_of(endpoint.invoke_async("/v1/videos/sync", body)["Body"].read()).shape
    assert (frames, f"{width}x{height}") == (17, endpoint.size)


@pytest.mark.skipif("config.getoption('--aws-endpoint')", reason="it tests that option")
@pytest.mark.model("tts")
def test_option_sends_the_chosen_cases_where_the_callers_variables_point(served):
    """`local` stands in for the account."""

    def run(choice, *options):
        command = [sys.executable, "-m", "pytest", HERE, "-p", "no:cacheprovider", "--aws-endpoint=mine", "-k", choice]
        return subprocess.run([*command, *options], capture_output=True, text=True).stdout

    with local_s3(), local_sagemaker(served("tts").url):
        assert "3 passed" in run("speech-realtime")
        assert "1 passed" in run("speech-async", f"--aws-bucket={BUCKET}")
        assert "is one endpoint" in run("tts")
