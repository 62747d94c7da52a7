"""LiveKit's OpenAI plugin, Pipecat's OpenAI service and LiteLLM, unchanged, at a container and through the proxy."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
from starlette.requests import Request

from omni_sm_serve import aws
from omni_sm_serve.engine.relay import Relay
from omni_sm_serve.proxy.app import Proxy, Upstream
from omni_sm_serve.proxy.server import serving
from tests.support.media import sound_of
from tests.support.sagemaker import local_sagemaker
from tests.support.servers import run_app

ROOT = Path(__file__).parents[2]
TEXT, SEED, KEY = "Hello there.", 3, "sk-proxy"
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION", "OTEL_SDK_DISABLED": "true"}
# An MP3 encoder puts 1,105 samples before the sound, and fills up its last frame.
MOST_PADDING = 2400

pytestmark = [pytest.mark.tier("full"), pytest.mark.model("tts")]


@pytest.fixture(scope="module")
def python():
    found = ROOT / ".venvs/frameworks/bin/python"
    if not found.exists():
        pytest.skip("it needs `scripts/install frameworks`, which `scripts/test full` runs")
    return found


def seeding(url):
    """Returns a relay that adds a seed to each request, as no framework sends one and the speech must be compared."""
    relay = Relay(url)

    async def app(scope, receive, send):
        if scope.get("method") != "POST":
            return await relay(scope, receive, send)
        body = json.dumps(await Request(scope, receive).json() | {"seed": SEED}).encode()
        unread = [{"type": "http.request", "body": body}]

        async def receive_seeded():
            return unread.pop() if unread else await receive()

        headers = dict(scope["headers"]) | {b"content-length": b"%d" % len(body)}
        return await relay(scope | {"headers": list(headers.items())}, receive_seeded, send)

    return app


@pytest.fixture(params=["container", "proxy"])
def url(request, python, served):
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(run_app(seeding(served("tts").url)))
        if request.param == "proxy":
            stack.enter_context(local_sagemaker(url))
            url = stack.enter_context(serving(Proxy(aws.Client("my-tts"), Upstream("my-tts"), KEY), 0))
        yield url


def speech_of(client, seed):
    rate, samples = sound_of(client.invoke("/v1/audio/speech", {"input": TEXT, "voice": "ryan", "seed": seed}).content)
    return rate, samples[:, 0].astype(float)


def likeness(heard, spoken):
    """Returns the correlation of two sounds, at the delay of `heard` where it is highest."""
    delay = np.correlate(heard, spoken, "valid").argmax()
    return np.corrcoef(heard[delay : delay + len(spoken)], spoken)[0, 1]


@pytest.mark.parametrize("framework", ["livekit", "pipecat", "litellm"])
def test_defaults_give_the_engines_speech(python, served, url, framework, tmp_path):
    command = [python, ROOT / "tests/support/frameworks.py", framework, TEXT, tmp_path / "heard"]
    variables = {"PATH": os.environ["PATH"], "OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": KEY, **OFFLINE}
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    with av.open(tmp_path / "heard") as file:
        frames = list(file.decode(audio=0))
    heard = np.concatenate([frame.to_ndarray()[0] for frame in frames]).astype(float)
    rate, spoken = speech_of(served("tts"), SEED)
    assert (frames[0].sample_rate, frames[0].layout.nb_channels) == (rate, 1)
    assert 0 <= len(heard) - len(spoken) <= MOST_PADDING
    assert likeness(heard, spoken) > 0.6  # the tiny model's speech is noise, of which MP3 keeps about 0.8
