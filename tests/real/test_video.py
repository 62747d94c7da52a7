import json
import shutil

import pytest

from tests.support.media import data_url, distance, frames_of, png
from tests.support.servers import closing_of, error_of, wait_until
from tests.support.weights import altered_adapter, zeroed

pytestmark = pytest.mark.model("video")

SYNC = "/v1/videos/sync"
BODY = {"prompt": "waves, 海", "size": "96x64", "num_frames": 9, "num_inference_steps": 2, "seed": 0}
HALVES = [{"name": "film", "scale": 0.5}] * 2


@pytest.fixture
def client(served):
    return served("video")


def video(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "video/mp4"
    assert int(response.headers["content-length"]) == len(response.content)
    return response.content


def as_multipart(fields):
    return {name: (None, str(value)) for name, value in fields.items()}


@pytest.mark.newest
def test_video_from_json_multipart_and_urlencoded_is_the_same(client):
    mp4 = video(client.invoke(SYNC, BODY))
    assert frames_of(mp4).shape == (9, 64, 96, 3)
    assert video(client.invoke(SYNC, files=as_multipart(BODY))) == mp4
    assert video(client.invoke(SYNC, data=BODY)) == mp4


def test_adapter_applies_in_json_in_forms_and_as_the_openai_sdk_writes_it(client):
    adapted = video(client.invoke(SYNC, BODY | {"lora": "film"}))
    assert distance(frames_of(adapted), frames_of(video(client.invoke(SYNC, BODY)))) > 0.5
    for choice in ({"lora": '{"name": "film"}'}, {"lora[name]": "film"}, {"model": "film"}):
        assert video(client.post(SYNC, files=as_multipart(BODY | choice))) == adapted


def test_image_adapter_on_a_video_model_is_refused(client, models):
    folder = shutil.copytree(models / "image/adapters/ink", models / "video/uploads/ink")
    response = client.invoke(SYNC, BODY | {"lora": {"name": "ink", "path": str(folder)}})
    assert "made for another model" in error_of(response, 400)


def test_adapter_without_effect_is_refused(client, models):
    folder = altered_adapter(models / "video/adapters/film", models / "video/uploads/zero", zeroed)
    assert "has no effect" in error_of(client.post("/adapters", json={"name": "zero", "src": str(folder)}), 400)


def test_two_halves_of_an_adapter_stack_to_the_whole(client):
    def frames(**request):
        return frames_of(video(client.invoke(SYNC, **request)))

    base, whole, stacked = (frames(body=BODY | {"lora": lora}) for lora in (None, "film", HALVES))
    assert distance(stacked, whole) < distance(stacked, base) / 2
    assert distance(stacked, frames(data=BODY | {"lora": json.dumps(HALVES)})) == 0


def test_job_is_created_polled_downloaded_and_deleted(client):
    job = client.invoke("/v1/videos", BODY | {"lora": HALVES}).json()["id"]
    wait_until(lambda: client.invoke(f"/v1/videos/{job}", {}).json()["status"] == "completed", 60)
    assert job in [item["id"] for item in client.invoke("/v1/videos?limit=5", attributes="method=GET").json()["data"]]
    assert video(client.invoke(f"/v1/videos/{job}/content")) == video(client.invoke(SYNC, BODY | {"lora": HALVES}))
    assert client.invoke(f"/v1/videos/{job}", attributes="method=DELETE").json()["deleted"]
    error_of(client.invoke(f"/v1/videos/{job}"), 404)


@pytest.mark.model("image-to-video")
def test_2_mb_reference_image_in_json_changes_the_result(served):
    client = served("image-to-video")
    first, second = png(850, 850, seed=1), png(850, 850, seed=2)
    assert len(first) > 2_000_000
    one, other = (
        video(client.invoke(SYNC, BODY | {"image_reference": {"image_url": data_url(i)}})) for i in (first, second)
    )
    assert distance(frames_of(one), frames_of(other)) > 0
    assert video(client.invoke(SYNC, BODY | {"input_reference": data_url(first)})) == one
    assert video(client.invoke(SYNC, data=BODY, files={"input_reference": ("a.png", first)})) == one
    assert "warm-up on" not in client.server.log.read_text()


def test_socket_streams_video_from_a_binary_first_message(client):
    def stream(**extra):
        with client.socket("/v1/realtime/video") as websocket:
            websocket.send(json.dumps({"type": "session.start", **BODY, **extra}).encode())
            frames, code, _ = closing_of(websocket)
        events = [json.loads(frame)["type"] for frame in frames if isinstance(frame, str)]
        assert (events[0], events[-1], code) == ("video.start", "session.done", 1000)
        return frames_of(b"".join(frame for frame in frames if isinstance(frame, bytes)))

    base = stream()
    assert base.shape == (9, 64, 96, 3)
    assert distance(base, stream(lora="film")) > 0.5
    assert distance(base, stream(lora=HALVES)) > 0.5


@pytest.mark.parametrize(
    ("path", "hint"), [("/invocations-bidirectional-stream", "ModelInvocationPath"), ("/v1/other", "/v1/other")]
)
def test_unlisted_socket_is_closed_with_a_reason(client, path, hint):
    with client.socket(path) as websocket:
        frames, code, reason = closing_of(websocket)
    assert (frames, code) == ([], 1008)
    assert hint in reason
