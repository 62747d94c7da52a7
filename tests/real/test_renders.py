"""A render stops when its callers have left, reports its progress, and ends the container if it hangs."""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.files import chat_about
from tests.support.media import b64, distance, image_of, png
from tests.support.processes import Family
from tests.support.servers import Client, error_of, wait_until
from tests.support.tiers import on

IMAGES, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
SYNC, JOBS = "/v1/videos/sync", "/v1/videos"
SHORT = {"prompt": "a red fox", "size": "64x64", "num_inference_steps": 2, "seed": 7}
LONG = {"size": "512x512", "num_inference_steps": 200}
CLIP = {"num_frames": 17}


def stops(client):
    return [int(percent) for percent in re.findall(r"A render was stopped at (\d+)%", client.server.log.read_text())]


def leave(client, route, body, seconds=1.5):
    with pytest.raises(httpx.ReadTimeout):
        client.invoke(route, body, timeout=seconds)


@contextlib.contextmanager
def stopping_a_render(client):
    before = len(stops(client))
    yield
    assert wait_until(lambda: stops(client)[before:], 30)[0] < 50


@pytest.mark.parametrize(
    ("model", "route", "fields"),
    [
        on("image", IMAGES, {}, marks=pytest.mark.newest),
        on("image", CHAT, {"messages": chat_about(), "prompt": None}, marks=pytest.mark.newest),
        on("edit", EDITS, {"image": b64(png())}, marks=pytest.mark.newest),
        on("video", SYNC, CLIP, marks=pytest.mark.newest),
        on("audio", "/v1/audio/generate", {"input": "rain", "audio_length": 2}),
    ],
)
def test_render_stops_when_its_caller_leaves_and_the_next_is_unchanged(served, model, route, fields):
    client = served(model)

    def media():
        reply = client.invoke(route, SHORT | fields)
        assert reply.status_code == 200, reply.text
        return re.findall(rb"[\w+/]{999,}", reply.content) or reply.content

    before = media()
    with stopping_a_render(client):
        leave(client, route, SHORT | fields | LONG | {"num_inference_steps": 200 if route in (IMAGES, SYNC) else 1000})
    assert media() == before


@pytest.mark.newest
def test_batch_goes_on_for_the_neighbour_who_still_waits(served):
    client, body = served("image"), SHORT | {"size": "256x256", "num_inference_steps": 100}
    alone = client.invoke(IMAGES, body)
    scratch = Family(client.server.process).scratch

    def rendering():
        """Counts the status files. /metrics asks the engine, which may answer only when the render is over."""
        return len(list(scratch.glob("renders-*/*")))

    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(client.invoke, IMAGES, body)  # the next two wait for it, and then share a batch
        wait_until(lambda: rendering() == 1, 60)
        waiting = pool.submit(client.invoke, IMAGES, body)
        with client.raw_call(IMAGES, body | {"seed": 8}):
            wait_until(lambda: rendering() == 2, 60)
            first.result()
            before = stops(client)
        assert distance(image_of(waiting.result()), image_of(alone)) < 1
    assert stops(client) == before


@pytest.mark.model("video")
@pytest.mark.newest
def test_job_reports_its_steps_and_stops_when_deleted(served):
    client = served("video")
    job = f"{JOBS}/{client.invoke(JOBS, SHORT | CLIP | LONG | {'size': '256x256'}).json()['id']}"
    first = wait_until(lambda: client.invoke(job).json()["progress"], 60)
    wait_until(lambda: first < client.invoke(job).json()["progress"] < 50, 60)
    assert client.invoke(job).json()["status"] == "in_progress"
    with stopping_a_render(client):
        assert client.invoke(job, attributes="method=DELETE").json()["deleted"]


@pytest.mark.model("video")
@pytest.mark.newest
def test_closing_the_video_socket_stops_its_render(served):
    client = served("video")
    with stopping_a_render(client), client.socket("/v1/realtime/video") as websocket:
        websocket.send(json.dumps({"type": "session.start", **SHORT, **CLIP, **LONG}))
        assert "video.start" in websocket.recv(30)
        time.sleep(1)  # so that it has begun, and is not merely taken out of the engine's queue


@pytest.mark.newest
def test_two_workers_stop_together_and_one_that_hangs_ends_the_container(launch):
    settings = {"SM_VLLM_TENSOR_PARALLEL_SIZE": "2", "OMNI_SM_STALL_TIMEOUT": "6", "OMP_NUM_THREADS": "1"}
    with launch("image", **settings) as server, Client(server.url) as client, ThreadPoolExecutor() as pool:
        client.server = server
        server.wait_until_ready(500)
        before = image_of(client.invoke(IMAGES, SHORT))
        long = SHORT | {"size": "1024x1024", "num_inference_steps": 200}
        leave(client, IMAGES, long, 9)  # longer than a hang may last
        assert client.get("/ping").status_code == 200
        first, second = wait_until(lambda: len(found := stops(client)) == 2 and found, 30)
        assert 0 < first == second < 99
        assert distance(before, image_of(client.invoke(IMAGES, SHORT))) == 0

        family = psutil.Process(server.process.pid).children(recursive=True)
        worker = next(process for process in family if "DiffusionWorker" in " ".join(process.cmdline()))
        worker.suspend()
        assert "A render hangs" in error_of(pool.submit(client.invoke, IMAGES, SHORT).result(90), 502)
        assert server.process.wait(60) == 1
        assert "A render hangs" in server.last_message()
