import asyncio
import bisect
import dataclasses
import itertools
import random
import re
import threading
import time

import openai
import pytest
from starlette.responses import Response

from omni_sm_serve.gateway.jobs import heartbeats, job_record, runner, stored_jobs
from omni_sm_serve.protocol import limits
from omni_sm_serve.store import async_store, records
from omni_sm_serve.store.base import StoredKey
from tests.support.sagemaker import BUCKET
from tests.support.servers import error_of, wait_until
from tests.support.stateful_engine import JOBS, SpeechEngine, VideoEngine


class Holding(VideoEngine):
    def __init__(self):
        super().__init__()
        self.holding = True


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(job_record, "PROGRESS_SECONDS", 0.05)
    monkeypatch.setattr(async_store, "RETRY_SECONDS", 0.05)


@pytest.fixture
def watchful(monkeypatch):
    monkeypatch.setattr(heartbeats, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(heartbeats, "RECOVERY_SECONDS", 0.05)


def submit(client, prompt="a fox", attributes="", **fields):
    reply = client.invoke(JOBS, {"prompt": prompt, **fields}, attributes=attributes)
    assert (reply.status_code, reply.json().get("status")) == (200, "queued"), reply.text
    return reply.json()["id"]


def once(client, job, status):
    return wait_until(lambda: (video := client.get(f"{JOBS}/{job}").json()).get("status") == status and video)


def on_loop(client, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, client.url.loop)


def test_job_is_polled_listed_downloaded_and_deleted_on_any_instance(instance, location):
    one, other = instance(Holding, location), instance(VideoEngine, location)
    job = submit(one, size="96x64")
    assert once(other, job, "in_progress")["progress"] == 40
    assert "in-progress" in error_of(other.get(f"{JOBS}/{job}/content"), 404)
    one.engine.holding = False
    video = once(other, job, "completed")
    assert video.items() >= {"id": job, "progress": 100, "size": "96x64", "inference_time_s": 1.5}.items()
    assert video["expires_at"] == video["completed_at"] + 3600
    wait_until(lambda: not one.engine.jobs)
    assert other.get(JOBS).json()["data"] == [video]
    content = other.invoke(f"{JOBS}/{job}/content")
    assert (content.content, content.headers["content-type"]) == (b"a fox", "video/mp4")
    assert other.invoke(f"{JOBS}/{job}", attributes="method=DELETE").json()["deleted"]
    for reply in (one.get(f"{JOBS}/{job}"), one.get(f"{JOBS}/{job}/content"), one.delete(f"{JOBS}/{job}")):
        assert "not found" in error_of(reply, 404)
    assert one.metric("omni_sm_queue_bytes") == one.metric("omni_sm_admitted_requests") == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openais_client_pages_through_the_jobs(instance, tmp_path):
    client = instance(VideoEngine, str(tmp_path))
    ids = [submit(client) for _ in range(5)]
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk:
        assert [video.id for video in sdk.videos.list(limit=2)] == ids[::-1]
        assert [video.id for video in sdk.videos.list(limit=2, order="asc")] == ids
    assert "asc or desc" in error_of(client.get(f"{JOBS}?order=up"), 400)
    assert "not found" in error_of(client.get(f"{JOBS}/..%5Cvoices"), 404)


def test_jobs_wait_their_turn_in_groups(instance, tmp_path):
    class Batching(Holding):
        def __init__(self):
            super().__init__()
            self.profile = dataclasses.replace(self.profile, batch_size=2)

    client = instance(Batching, str(tmp_path), OMNI_SM_MAX_QUEUE="5")
    ids = [submit(client, name, size=f"{ord(name[0])}x64") for name in ("a1", "b1", "c1", "b2", "c2")]
    assert "5 video jobs are open" in error_of(client.invoke(JOBS, {"prompt": "more"}), 429)
    wait_until(lambda: client.engine.begun == ["a1", "b1", "b2", "c1"])
    assert client.metric("omni_sm_queue_depth") == 1
    assert client.get(f"{JOBS}/{ids[-1]}").json()["status"] == "queued"
    client.engine.holding = False
    for job in ids:
        once(client, job, "completed")


def test_deleting_a_job_elsewhere_stops_it_or_keeps_it_from_the_engine(instance, location):
    one, other = instance(Holding, location, OMNI_SM_MAX_CONCURRENCY="1"), instance(VideoEngine, location)
    running, waiting, last = (submit(one, name) for name in ("running", "waiting", "last"))
    other.delete(f"{JOBS}/{waiting}")
    other.delete(f"{JOBS}/{running}")
    wait_until(lambda: list(one.engine.jobs.values()) == ["last"])
    assert one.engine.begun == ["running", "last"]
    assert [video["id"] for video in other.get(JOBS).json()["data"]] == [last]


def test_deleting_a_job_where_it_runs_is_no_failure_of_the_gateway(instance, tmp_path, logged):
    client = instance(Holding, str(tmp_path))
    once(client, job := submit(client), "in_progress")
    assert client.delete(f"{JOBS}/{job}").json()["deleted"]
    on_loop(client, client.gateway.wait_for_jobs(5)).result(10)
    assert [record.fields["status"] for record in logged.records if record.msg == "video job"] == [409]


def test_job_that_is_deleted_elsewhere_at_its_end_writes_no_output(instance, bucket, monkeypatch):
    monkeypatch.setattr(job_record, "PROGRESS_SECONDS", 1000)
    one = instance(Holding, bucket.store, OMNI_SM_S3_PREFIXES="s3://media/out")
    job = submit(one, attributes="output=s3://media/out/gone/")
    assert instance(VideoEngine, bucket.store).delete(f"{JOBS}/{job}").json()["deleted"]
    one.engine.holding = False
    on_loop(one, one.gateway.wait_for_jobs(5)).result(10)
    assert "Contents" not in bucket.list_objects_v2(Bucket=BUCKET, Prefix="out/gone/")


def test_refusal_is_the_answer_if_the_engine_is_free_and_a_failed_job_if_not(instance, tmp_path):
    client = instance(Holding, str(tmp_path), OMNI_SM_MAX_CONCURRENCY="1")
    assert "not a size" in error_of(client.invoke(JOBS, {"prompt": "refused"}), 400)
    assert client.get(JOBS).json()["data"] == []
    _, refused, broken = (submit(client, name) for name in ("first", "refused", "breaks"))
    assert "needs a prompt" in error_of(client.invoke(JOBS, {"size": "8x8"}), 400)
    client.engine.holding = False
    error = once(client, refused, "failed")["error"]
    assert error == {"code": 400, "message": "size: not a size.", "type": "BadRequestError"}
    assert once(client, broken, "failed")["error"] == {
        "code": 500,
        "message": "No memory.",
        "type": "InternalServerError",
    }
    assert "No memory" in error_of(client.get(f"{JOBS}/{broken}/content"), 422)


def test_output_of_a_job(instance, bucket, start):
    client, folder = instance(VideoEngine, bucket.store, OMNI_SM_S3_PREFIXES="s3://media/out"), "s3://media/out/"
    job = submit(client, attributes=f"output={folder}")
    stored = [{"location": f"{folder}{job}.mp4", "content_type": "video/mp4", "size": 5}]
    assert once(client, job, "completed")["outputs"] == stored
    client.invoke(f"{JOBS}/{job}/content", attributes=f"output={folder}again.mp4")
    for name in (job, "again"):
        assert bucket.get_object(Bucket=BUCKET, Key=f"out/{name}.mp4")["Body"].read() == b"a fox"
    for refusal, said in (((403, "AccessDenied"), "s3:PutObject"), ((400, "KMS.DisabledException"), "KMS.Disabled")):
        bucket.weather.before = lambda _, path, refusal=refusal: "/out/" in path and refusal
        denied = once(client, submit(client, attributes=f"output={folder}"), "failed")
        content, message = f"{JOBS}/{denied['id']}/content", denied["error"]["message"]
        assert (said in message, content in message, client.get(content).content) == (True, True, b"a fox")
    throttled = [(400, "KMS.ThrottlingException")] * 2
    bucket.weather.before = lambda _, path: "/out/" in path and throttled and throttled.pop()
    assert once(client, submit(client, attributes=f"output={folder}"), "completed")["outputs"]
    assert not throttled
    alone = start(OMNI_SM_S3_PREFIXES="s3://media/out").invoke(JOBS, {"prompt": "a"}, attributes=f"output={folder}")
    assert "needs OMNI_SM_STORE" in error_of(alone, 400)


@pytest.mark.parametrize("finishes", [True, False])
def test_shutdown_gives_a_running_job_the_drain_time_and_fails_the_rest(instance, location, finishes):
    one, other = instance(Holding, location, OMNI_SM_MAX_CONCURRENCY="1"), instance(VideoEngine, location)
    running, waiting = submit(one), submit(one)
    draining = on_loop(one, one.gateway.drain(10 if finishes else 0.3))
    assert "shut down" in once(other, waiting, "failed")["error"]["message"]
    one.engine.holding = not finishes
    draining.result(15)
    on_loop(one, one.gateway.wait_for_jobs(5)).result(10)
    assert other.get(f"{JOBS}/{running}").json()["status"] == ("completed" if finishes else "failed")


def test_job_without_a_sign_of_life_fails_for_good(instance, location, monkeypatch, watchful, logged):
    monkeypatch.setattr(job_record, "PROGRESS_SECONDS", 1000)
    one, other = instance(Holding, location), instance(VideoEngine, location)
    job = submit(one)
    monkeypatch.setattr(limits, "JOB_LOST_SECONDS", 0)
    assert "was stopped" in once(other, job, "failed")["error"]["message"]
    one.engine.holding = False
    on_loop(one, one.gateway.wait_for_jobs(5)).result(10)
    assert [video["status"] for video in one.get(JOBS).json()["data"]] == ["failed"]
    assert "damaged" not in logged.text


@pytest.mark.parametrize("failing", ["", "PUT .*/instances/"], ids=["all", "heartbeats"])
def test_silence_during_an_outage_is_not_held_against_a_job(instance, bucket, monkeypatch, watchful, failing):
    monkeypatch.setattr(job_record, "PROGRESS_SECONDS", 1000)
    monkeypatch.setattr(heartbeats, "RECOVERY_SECONDS", 1.5)
    one, idle = instance(Holding, bucket.store), instance(VideoEngine, bucket.store)
    job = submit(one)
    time.sleep(1.5)
    bucket.weather.before = lambda method, path: re.match(failing, f"{method} {path}") and (403, "AccessDenied")
    time.sleep(0.5)
    bucket.weather.clear()
    monkeypatch.setattr(limits, "JOB_LOST_SECONDS", 0)
    assert idle.get(f"{JOBS}/{job}").json()["status"] == "queued"
    once(idle, job, "failed")


def test_one_object_that_keeps_failing_keeps_no_dead_job_open(instance, bucket, monkeypatch, watchful):
    monkeypatch.setattr(job_record, "PROGRESS_SECONDS", 1000)
    monkeypatch.setattr(heartbeats, "RECOVERY_SECONDS", 1)
    monkeypatch.setattr(limits, "JOB_LOST_SECONDS", 0)
    client, denied = instance(Holding, bucket.store), stored_jobs.new_id()
    job = submit(instance(Holding, bucket.store))
    bucket.weather.before = lambda _, path: denied in path and (403, "AccessDenied")
    wait_until(
        lambda: error_of(client.get(f"{JOBS}/{denied}"), 502) and "was stopped" in client.get(f"{JOBS}/{job}").text
    )


def test_model_without_video_does_not_watch_the_store(instance, bucket, watchful):
    instance(SpeechEngine, bucket.store)
    time.sleep(0.3)
    bucket.weather.clear()
    time.sleep(0.3)
    assert not bucket.weather.calls


def test_job_that_waits_for_long_is_not_taken_for_lost(instance, tmp_path, monkeypatch, watchful):
    monkeypatch.setattr(limits, "JOB_LOST_SECONDS", 0.6)
    client = instance(Holding, str(tmp_path), OMNI_SM_MAX_CONCURRENCY="1")
    submit(client), submit(client)
    time.sleep(1)
    assert [video["status"] for video in client.get(JOBS).json()["data"]] == ["queued", "in_progress"]


def test_outage_refuses_new_jobs_and_loses_no_accepted_one(instance, bucket):
    client = instance(Holding, bucket.store)
    job = submit(client)
    bucket.weather.before = lambda *_: (503, "SlowDown")
    for reply in (client.invoke(JOBS, {"prompt": "b"}), client.get(f"{JOBS}/{job}"), client.delete(f"{JOBS}/{job}")):
        assert "SlowDown" in error_of(reply, 502)
    client.engine.holding = False
    wait_until(lambda: sum("/videos/" in path for _, path in bucket.weather.calls) > 6)
    lost_answers = [(500, "X")] * 3
    bucket.weather.after = lambda method, _: method == "PUT" and lost_answers and lost_answers.pop()
    bucket.weather.before = lambda *_: None
    once(client, job, "completed")
    assert (client.get(f"{JOBS}/{job}/content").content, client.engine.begun) == (b"a fox", ["a fox"])


def test_delete_whose_answer_was_lost_is_a_success(instance, bucket):
    client, errors = instance(VideoEngine, bucket.store), {"DELETE": (500, "X")}
    once(client, job := submit(client), "completed")
    bucket.weather.after = lambda method, _: errors.pop(method, None)
    assert client.delete(f"{JOBS}/{job}").status_code == 200
    assert not errors


def test_expired_jobs_and_stray_videos_are_removed_unasked(instance, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_jobs, "SWEEP_SECONDS", 0.1)
    client = instance(VideoEngine, str(tmp_path / "store"), VLLM_OMNI_SERVER_STORAGE__FILE_TTL="2")
    job = submit(client)
    once(client, job, "completed")
    (stray := tmp_path / f"store/videos/{stored_jobs.new_id()}.mp4").touch()
    wait_until(lambda: not stray.exists())
    assert client.get(f"{JOBS}/{job}/content").content == b"a fox"
    wait_until(lambda: not list(tmp_path.glob("store/*/video_gen_*")))


def test_waiting_jobs_write_nothing_and_another_instance_knows_them_alive(instance, bucket, monkeypatch, watchful):
    monkeypatch.setattr(job_record, "PROGRESS_SECONDS", 0.2)
    monkeypatch.setattr(limits, "JOB_LOST_SECONDS", 2)
    one, other = instance(Holding, bucket.store, OMNI_SM_MAX_CONCURRENCY="1"), instance(VideoEngine, bucket.store)
    _, *waiting = [submit(one) for _ in range(6)]
    bucket.weather.clear()
    time.sleep(2.5)
    assert [
        path for method, path in bucket.weather.calls if method == "PUT" and any(job in path for job in waiting)
    ] == []
    assert [video["status"] for video in other.get(JOBS).json()["data"]] == [*["queued"] * 5, "in_progress"]


def test_store_that_hangs_does_not_keep_the_engine_idle(instance, bucket):
    client, flowing = instance(Holding, bucket.store, OMNI_SM_MAX_CONCURRENCY="1"), threading.Event()
    for index in range(6):
        submit(client, str(index))
    bucket.weather.before = lambda *_: flowing.wait(30) and None
    client.engine.holding = False
    try:
        assert client.invoke(f"{JOBS}/sync", {"prompt": "last"}, timeout=limits.STORE_SECONDS).content == b"last"
    finally:
        flowing.set()
    assert client.engine.begun == [*"012345", "last"]


def test_poll_that_fails_once_does_not_fail_the_job(instance, tmp_path):
    client = instance(Holding, str(tmp_path))
    job = submit(client)
    (theirs,) = wait_until(lambda: list(client.engine.jobs))

    async def busy_once(request, seen):
        del client.engine.handlers[seen.path]
        return Response(status_code=503)

    client.engine.handlers |= dict.fromkeys([f"{JOBS}/{theirs}", f"{JOBS}/{theirs}/content"], busy_once)
    wait_until(lambda: f"{JOBS}/{theirs}" not in client.engine.handlers)
    client.engine.holding = False
    once(client, job, "completed")
    assert (client.get(f"{JOBS}/{job}/content").content, client.engine.handlers) == (b"a fox", {})


def test_video_that_s3_refuses_for_good_is_not_tried_again(instance, bucket):
    client = instance(VideoEngine, bucket.store)
    bucket.weather.before = lambda method, path: method == "PUT" and "/videos/" in path and (400, "KMS.Disabled")
    assert "KMS.Disabled" in once(client, submit(client), "failed")["error"]["message"]
    assert sum(method == "PUT" and "/videos/" in path for method, path in bucket.weather.calls) == 1


def test_stored_video_is_read_in_pieces(instance, location, monkeypatch):
    monkeypatch.setattr(stored_jobs, "_PIECE_BYTES", 4)
    client = instance(VideoEngine, location)
    for prompt in ("abc", "12345678", "a fox in the snow"):
        once(client, job := submit(client, prompt), "completed")
        reply = client.get(f"{JOBS}/{job}/content")
        assert (reply.text, reply.headers["content-length"]) == (prompt, str(len(prompt)))


class Keys:
    """A store of finished jobs that counts the keys which it lists."""

    def __init__(self, ids):
        self.keys, self.listed = sorted(map(records.job_key, ids)), 0

    async def entries(self, folder, after, limit):
        start = bisect.bisect(self.keys, after)
        self.listed += len(found := self.keys[start : start + limit])
        return [StoredKey(key, 0, 0) for key in found]

    async def read_each(self, keys, read):
        return keys


@pytest.mark.parametrize("count", [0, 3, 200, 20_000])
@pytest.mark.parametrize(("apart", "ago"), [(1e-4, 0), (1e-4, 3000), (60, 0), (0, 5), (1, -(10**6))])
def test_page_of_jobs_lists_few_keys_however_many_there_are(count, apart, ago):
    chance = random.Random(count)
    times = (time.time() - ago - index * apart for index in range(count))
    store = Keys(f"video_gen_{int(when * 1e6):014x}{chance.getrandbits(72):018x}" for when in times)
    for newest_first, size in itertools.product((True, False), (1, 100)):
        expected = store.keys[::-1] if newest_first else store.keys
        for skipped in {0, count // 2, max(0, count - 2)}:
            store.listed, after = 0, expected[skipped - 1][5:-5] if skipped else None
            page = stored_jobs.Jobs(store, None, None).page(after, size, newest_first=newest_first)
            assert asyncio.run(page) == (expected[skipped:][:size], count > skipped + size)
            assert store.listed <= 30 * limits.PAGE_ITEMS  # a bisection's steps


def test_waiting_job_that_is_deleted_elsewhere_frees_its_place(instance, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "DELETED_SECONDS", 0.05)
    one = instance(Holding, str(tmp_path), OMNI_SM_MAX_CONCURRENCY="1", OMNI_SM_MAX_QUEUE="3")
    _, deleted, kept = (submit(one) for _ in range(3))
    instance(VideoEngine, str(tmp_path)).delete(f"{JOBS}/{deleted}")
    wait_until(lambda: one.invoke(JOBS, {"prompt": "b"}).status_code == 200)
    one.engine.holding = False
    once(one, kept, "completed")
