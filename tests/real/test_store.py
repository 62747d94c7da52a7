"""Two real servers on one store. Voices run on moto and jobs on a directory; --both-stores crosses them too."""

import base64
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.real.test_speech import HELLO, SPEECH, VOICES, noise, speak, speak_on_socket
from tests.support.media import frames_of
from tests.support.sagemaker import BUCKET, local_s3
from tests.support.servers import Client, error_of, wait_until

JOBS = "/v1/videos"
SHORT = {"prompt": "waves", "size": "96x64", "num_frames": 9, "num_inference_steps": 2, "seed": 0}
LONG = SHORT | {"size": "256x256", "num_frames": 81, "num_inference_steps": 200}


@pytest.fixture
def s3():
    with local_s3() as client:
        yield client


@pytest.fixture(params=["s3", "directory"])
def kind(request):
    usual = "s3" if request.node.get_closest_marker("autoregressive") else "directory"
    if request.param != usual and not request.config.getoption("--both-stores"):
        pytest.skip("needs --both-stores")
    return request.param


@pytest.fixture
def instances(launch, kind, s3, tmp_path):
    with contextlib.ExitStack() as stack:

        def instances(count, model, **variables):
            variables |= {
                "OMNI_SM_STORE": f"s3://{BUCKET}/store" if kind == "s3" else str(tmp_path / "store"),
                "OMNI_SM_S3_PREFIXES": f"s3://{BUCKET}",
                "XDG_CACHE_HOME": str(tmp_path / "home"),
            }
            servers = [stack.enter_context(launch(model, **variables)) for _ in range(count)]
            clients = [stack.enter_context(Client(server.url)) for server in servers]
            for client, server in zip(clients, servers, strict=True):
                client.server = server
                server.wait_until_ready(550)
            return clients

        yield instances


@contextlib.contextmanager
def outage(kind, s3, tmp_path):
    if kind == "s3":
        s3.weather.before = lambda *_: (503, "SlowDown")
    else:
        (tmp_path / "store").rename(tmp_path / "away")
    yield
    s3.weather.clear() if kind == "s3" else (tmp_path / "away").rename(tmp_path / "store")


def records(client, *lines):
    body = "\n".join(map(json.dumps, lines))
    reply = client.post("/invocations", content=body, headers={"content-type": "application/jsonlines"})
    return [json.loads(line) for line in reply.text.splitlines()]


def upload(client, seed):
    fields = {"name": "Anna", "consent": "c", "audio_sample": noise(seed)["ref_audio"], "ref_text": "Hi."}
    return client.invoke(VOICES, fields | {"overwrite": True})


@pytest.mark.autoregressive
def test_voices(instances, kind, s3, tmp_path):
    one, other = instances(2, "tts-base")
    assert "Invalid voice" in error_of(other.invoke(SPEECH, HELLO | {"voice": "anna"}), 400)
    assert upload(one, 1).status_code == 200
    first = speak(other, voice="anna")
    assert speak(one, voice="Anna") == first
    assert other.get(VOICES).json()["uploaded_voices"][0]["name"] == "Anna"
    on_socket = speak_on_socket(other, voice="anna", seed=3)
    items = [{"input": "Hi.", "voice": voice} for voice in ("anna", "nobody")]
    spoken, unknown = other.invoke(f"{SPEECH}/batch", {"items": items}).json()["results"]
    assert (spoken["status"], unknown["error"].endswith("lists the voices.")) == ("success", True)
    good, bad = records(other, HELLO | {"id": "a", "voice": "anna"}, HELLO | {"id": "b", "voice": "nobody"})
    assert base64.b64decode(good["body"]["b64_json"]) == first
    assert (bad["id"], bad["status"], "~" in bad["error"]["message"]) == ("b", 400, False)

    with ThreadPoolExecutor(2) as pool:
        assert {reply.status_code for reply in pool.map(upload, (one, other), (2, 3))} == {200}
    time.sleep(5)
    assert speak(one, voice="anna") == speak(other, voice="anna") != first
    assert speak_on_socket(other, voice="anna", seed=3) != on_socket

    embedding = np.random.default_rng(0).normal(size=32).tolist()
    stored = one.invoke(VOICES, {"name": "vector", "consent": "c", "speaker_embedding": embedding})
    assert stored.json()["voice"]["embedding_dim"] == 32
    assert speak(other, voice="vector") == speak(one, speaker_embedding=embedding, task_type="Base")
    assert one.delete(f"{VOICES}/vector").status_code == 200

    with outage(kind, s3, tmp_path):
        time.sleep(5)
        error_of(upload(one, 4), 502)
        error_of(other.invoke(SPEECH, HELLO | {"voice": "anna"}), 502)
        speak(other, **noise(1))
    assert "Invalid voice" in error_of(other.invoke(SPEECH, HELLO | {"voice": "vector"}), 400)

    assert upload(one, 1).status_code == 200
    one.server.process.kill()
    assert speak(other, voice="anna") == first


def submit(client, body, attributes=""):
    reply = client.invoke(JOBS, body, attributes=attributes)
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


def once(client, job, condition, seconds=60):
    def look():
        time.sleep(0.1)
        return condition(video := client.get(f"{JOBS}/{job}").json()) and video

    return wait_until(look, seconds)


def has_ended(video):
    return video["status"] in ("completed", "failed")


@pytest.mark.tier("ci")
def test_jobs(instances, kind, s3, tmp_path):
    one, other = instances(2, "video", OMNI_SM_MAX_CONCURRENCY="1")
    mp4 = other.invoke(f"{JOBS}/sync", SHORT | {"lora": "film"}).content
    assert "size" in error_of(one.invoke(JOBS, SHORT | {"size": "big"}), 400)

    deleted = submit(one, LONG)
    done = submit(one, SHORT | {"lora": "film"}, f"output=s3://{BUCKET}/out.mp4")
    once(other, deleted, lambda video: 0 < video["progress"] < 100)
    assert other.get(f"{JOBS}/{done}").json()["status"] == "queued"
    assert other.delete(f"{JOBS}/{deleted}").json()["deleted"]
    video = once(other, done, has_ended)
    assert (video["status"], video["inference_time_s"] > 0) == ("completed", True)
    assert "A render was stopped" in one.server.log.read_text()
    assert s3.get_object(Bucket=BUCKET, Key="out.mp4")["Body"].read() == mp4

    through_outage = submit(one, SHORT | {"num_inference_steps": 100})
    with outage(kind, s3, tmp_path):
        error_of(other.invoke(JOBS, SHORT), 502)
        wait_until(lambda: one.metric("omni_sm_admitted_requests") == 0, 60)
    assert once(other, through_outage, has_ended)["status"] == "completed"

    good, bad = records(other, SHORT | {"id": 1, "lora": "film"}, {"id": 2})
    assert (base64.b64decode(good["body"]["b64_json"]), bad["status"]) == (mp4, 400)

    running, waiting = submit(one, SHORT | {"num_inference_steps": 100}), submit(one, SHORT)
    one.server.process.terminate()
    assert one.server.process.wait(30) == 0
    assert frames_of(other.get(f"{JOBS}/{running}/content").content).shape == (9, 64, 96, 3)
    assert "shut down" in other.get(f"{JOBS}/{waiting}").json()["error"]["message"]
    assert other.get(f"{JOBS}/{done}/content").content == mp4
    assert [video["id"] for video in other.get(JOBS).json()["data"]] == [waiting, running, through_outage, done]


def test_new_instance_fails_the_job_of_a_killed_one_and_serves_its_results(instances):
    (old,) = instances(1, "video", OMNI_SM_MAX_CONCURRENCY="1")
    mp4 = old.invoke(f"{JOBS}/sync", SHORT | {"lora": "film"}).content
    done = submit(old, SHORT | {"lora": "film"})
    once(old, done, has_ended)
    killed = submit(old, LONG)
    once(old, killed, lambda video: video["progress"] > 0)
    old.server.process.kill()
    (new,) = instances(1, "video")
    assert "was stopped" in once(new, killed, has_ended)["error"]["message"]
    assert new.get(f"{JOBS}/{done}/content").content == mp4
