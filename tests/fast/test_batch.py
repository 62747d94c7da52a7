"""`batch`, in front of the fake engine."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from starlette.responses import JSONResponse, Response
from typer.testing import CliRunner

from omni_sm_serve.aws import features
from omni_sm_serve.batch import sender
from omni_sm_serve.batch.lines import read_lines
from omni_sm_serve.cli import app
from omni_sm_serve.errors import InvocationError
from omni_sm_serve.serve.child import free_port
from tests.support.fake_engine import opened
from tests.support.media import b64, png, wav
from tests.support.sagemaker import local_sagemaker, skip_without
from tests.support.servers import wait_until
from tests.support.stateful_engine import JOBS, SPEECH, VideoEngine, refusal

IMAGES = "/v1/images/generations"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, engine):
    async def speak(request, seen):
        text = seen.fields["input"]
        return refusal(400, "Not that.") if text == "bad" else Response(text.encode(), media_type="audio/wav")

    engine.handlers[SPEECH] = speak
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sender, "FIRST_PAUSE_SECONDS", 0.005)


def write(*lines):
    texts = [line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines]
    Path("in.jsonl").write_text("\n".join(texts) + "\n")


def arguments(target, *options, route=SPEECH):
    return ["batch", target, route, "in.jsonl", "--out", "out", *options]


def batch(*given, **named):
    return CliRunner().invoke(app, arguments(*given, **named))


def manifest():
    return [json.loads(line) for line in Path("out/manifest.jsonl").read_bytes().splitlines()]


def results():
    return [[Path("out", name).read_bytes() for name in entry["files"]] for entry in manifest()]


@pytest.mark.parametrize("mode", ["realtime", "async"])
def test_bad_lines_spoil_no_other_and_a_rerun_does_what_is_missing(engine, target, mode):
    if mode == "async" and "://" not in target:
        skip_without(features.INLINE_ASYNC)
    good = [{"id": "one", "input": "a"}, {"input": "b"}, {"input": "b"}]
    write("{oops", good[0], "", {"input": "bad"}, *good[1:], "[1]", {"id": "one", "input": "c"}, {"ref_audio": "@no"})
    done = batch(target, "--mode", mode)
    assert (done.exit_code, results()) == (1, [[], [b"a"], [], [b"b"], [b"b"], [], [], []])
    assert sorted(line.partition(":")[0] for line in done.stderr.splitlines()) == [f"Line {n}" for n in (1, 4, 7, 8, 9)]
    assert (manifest()[1]["files"], manifest()[2]["code"]) == (["one.wav"], 400)

    engine.seen.clear()
    Path("out/one.wav").unlink()
    write(*good, {"input": "new"})  # the other lines have moved up
    done = batch(target, "--mode", mode)
    assert (done.exit_code, sorted(seen.fields["input"] for seen in engine.seen)) == (0, ["a", "new"])
    assert results()[:4] == [[b"a"], [b"b"], [b"b"], [b"new"]]
    assert done.stdout.startswith("4 of 4 done, 2 of them in an earlier run.")


def test_edited_line_or_attachment_is_done_again(engine, client):
    for text, image, calls in (("a", png(4, 4), 1), ("a", png(4, 4), 1), ("b", png(4, 4), 2), ("b", png(5, 5), 3)):
        Path("x.png").write_bytes(image)
        write({"id": 7, "prompt": text, "image": "@x.png"})
        batch(client.url, route="/v1/images/edits")
        assert (len(engine.seen), len(manifest()), engine.last.fields["image"].data) == (calls, 1, image)


def test_result_stays_until_its_edited_line_succeeds(engine, client):
    write({"id": "a", "input": "first"})
    batch(client.url)
    assert batch(client.url, route="/v1/audio/speach").exit_code == 1
    assert [(entry["line"], entry["status"]) for entry in manifest()] == [(1, "failed"), (None, "done")]
    assert (batch(client.url, route="v1/audio/speech/").exit_code, results(), len(engine.seen)) == (0, [[b"first"]], 1)
    engine.reply(IMAGES, JSONResponse({"data": [{"b64_json": b64(png(4, 4))}]}))
    write({"id": "a", "prompt": "second"})
    batch(client.url, route=IMAGES)
    assert (results(), Path("out/a.wav").read_bytes()) == ([[png(4, 4)]], b"first")


def test_part_of_a_result_replaces_no_whole_one(engine, client):
    async def speak(request, seen):
        return Response(wav(len(seen.fields["input"]))) if seen.fields["input"] else JSONResponse({}, 400)

    engine.handlers[SPEECH] = speak
    for texts in (("a", "bb"), ("ccc", "")):
        write({"id": "a", "items": [{"input": text} for text in texts]})
        batch(client.url, route=f"{SPEECH}/batch")
    assert results() == [[wav(3)], [wav(1), wav(2)]]


def test_line_whose_object_was_overwritten_is_done_again(start, bucket):
    url = start(OMNI_SM_S3_PREFIXES="s3://media/out").url
    for text in ("first", "second", "first"):
        write({"input": text, "output": "s3://media/out/a.wav"})
        assert batch(url).exit_code == 0
        assert bucket.get_object(Bucket="media", Key="out/a.wav")["Body"].read() == text.encode()


def test_request_that_timed_out_may_have_written_its_object(engine, start, bucket):
    url = start(OMNI_SM_S3_PREFIXES="s3://media/out").url
    for text, timeout in (("first", "30"), ("second", "0.3"), ("first", "30")):
        write({"input": text, "output": "s3://media/out/a.wav"})
        (engine.gate.clear if text == "second" else engine.gate.set)()
        done = batch(url, "--timeout", timeout)
    assert done.stdout.startswith("1 of 1 done. ")


def test_another_component_makes_another_request():
    write({"input": "a"})
    assert len({read_lines(Path("in.jsonl"), SPEECH, "", name)[0].key for name in (None, "ink", "oil")}) == 3


def test_submission_to_another_target_is_not_collected(engine, client, endpoint):
    skip_without(features.INLINE_ASYNC)
    write({"input": "a"})
    engine.gate.clear()
    batch(endpoint, "--mode", "async", "--timeout", "0.3")
    engine.gate.set()
    assert (batch(f"http://127.0.0.1:{free_port()}").exit_code, "token" in manifest()[0]) == (1, True)
    assert batch(client.url).exit_code == 0
    wait_until(lambda: len(engine.seen) == 2)


def test_results_of_another_target_are_named(client):
    write({"input": "a"})
    assert batch(client.url).stderr == ""
    assert f"The results of {client.url} in out count as done" in batch(f"http://127.0.0.1:{free_port()}").stderr


def test_lines_cannot_overwrite_each_other_in_s3(start, bucket):
    url = start(OMNI_SM_S3_PREFIXES="s3://media/out").url
    write({"input": "a"}, {"input": "b"})
    assert "Line 2: Its output would overwrite" in batch(url, "--attributes", "output=s3://media/out/a.wav").stderr
    assert batch(url, "--attributes", "output=s3://media/out/").exit_code == 0


@pytest.mark.parametrize(
    "reply",
    [
        Response(b'data: {"choices": []}\n\ndata: {"error": {"message": "No."}}\n\n', media_type="text/event-stream"),
        Response(b"", media_type="audio/wav"),
    ],
)
def test_200_without_a_result_is_sent_again_in_the_next_run(engine, endpoint, reply):
    skip_without(features.INLINE_ASYNC)
    write({"input": "a"})
    speak = engine.handlers[SPEECH]
    engine.reply(SPEECH, reply)
    assert batch(endpoint, "--mode", "async").exit_code == 1
    engine.handlers[SPEECH] = speak
    assert (batch(endpoint, "--mode", "async").exit_code, results()) == (0, [[b"a"]])


def test_ids_become_distinct_names_inside_the_folder(engine, client):
    engine.reply(IMAGES, JSONResponse({"data": [{"b64_json": b64(png(4, 4))}] * 2}))
    ids = ["a", "A", "a.0", "../a", "-a", "ä", "x" * 300, "\ud800", 1]
    write(*(json.dumps({"id": name, "prompt": "p"}) for name in ids))
    assert batch(client.url, route=IMAGES).exit_code == 0
    assert [entry["id"] for entry in manifest()] == ids
    assert len({file.name.lower() for file in Path("out").glob("[!-.]*.png")}) == 2 * len(ids)


@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("cp1252", "\n")],
)
def test_file_as_saved_gives_the_same_or_names_the_cause(client, encoding, end):
    Path("in.jsonl").write_bytes(f'{{"input": "grün"}}{end}{end}{{"input": "é"}}'.encode(encoding))
    done = batch(client.url)
    if encoding.startswith("utf"):
        assert results() == [["grün".encode()], ["é".encode()]]
    else:
        assert (done.exit_code, done.stderr.count("Save the file as UTF-8")) == (1, 2)


def test_utf_16_file_that_is_cut_short_is_refused():
    Path("in.jsonl").write_bytes('{"input": "a"}\n'.encode("utf-16")[:-1])
    with pytest.raises(InvocationError, match="cannot be decoded as UTF-8 or UTF-16"):
        read_lines(Path("in.jsonl"), SPEECH, "", None)


@pytest.mark.parametrize("mode", ["realtime", "async"])
def test_429_is_retried(engine, target, mode):
    if mode == "async" and "://" not in target:
        skip_without(features.INLINE_ASYNC)
    replies = [refusal(429, "Full."), refusal(429, "Full."), Response(b"at last", media_type="audio/wav")]

    async def reply(request, seen):
        return replies.pop(0)

    engine.handlers[SPEECH] = reply
    write({"input": "a"})
    assert (batch(target, "--mode", mode).exit_code, results()) == (0, [[b"at last"]])


def test_time_out_is_not_sent_again_in_that_run_and_an_async_one_never(engine, endpoint):
    skip_without(features.INLINE_ASYNC)
    write({"input": "a"})
    for mode, calls in (("realtime", 1), ("async", 2)):
        engine.gate.clear()
        assert "not sent again" in batch(endpoint, "--mode", mode, "--timeout", "0.3").stderr
        engine.gate.set()
        wait_until(lambda calls=calls: len(engine.seen) == calls)
    assert (batch(endpoint, "--mode", "async").exit_code, results(), len(engine.seen)) == (0, [[b"a"]], 2)


def test_run_stops_when_nothing_gets_through(engine, client):
    write(*({"input": str(number)} for number in range(100)))
    assert "No request gets through" in str(batch(f"http://127.0.0.1:{free_port()}").exception)
    assert len(manifest()) < 20
    engine.reply(SPEECH, refusal(429, "Full."))
    assert "accepted no request for 0.5 s" in str(batch(client.url, "--timeout", "0.5").exception)


def test_video_jobs_are_waited_for(instance):
    write({"prompt": "waves"}, {"prompt": "breaks"})
    server = instance(VideoEngine, "")
    for _ in range(2):
        assert "Line 2: The job" in batch(server.url, route=JOBS).stderr
    assert (results(), sorted(server.engine.begun)) == ([[b"waves"], []], ["breaks", "breaks", "waves"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_run_goes_on_where_it_was(engine, client, number):
    write(*({"input": str(number)} for number in range(40)))
    speak = engine.handlers[SPEECH]

    async def hold_after_ten(request, seen):
        if len(engine.seen) >= 10:
            engine.gate.clear()
            engine.handlers[SPEECH] = speak
        return await speak(request, seen)

    engine.handlers[SPEECH] = hold_after_ten
    command = [sys.executable, "-m", "omni_sm_serve", *arguments(client.url, "--concurrency", "1")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: len(engine.seen) == 11)
        assert "Another batch" in str(batch(client.url).exception)
        process.send_signal(number)
        process.stderr.readline()
        engine.gate.set()
    assert (process.returncode, len(manifest())) == ((130, 11) if number == signal.SIGINT else (-9, 10))
    with open("out/manifest.jsonl", "a") as file:
        file.write('{"line": 12, "sta')
    assert (batch(client.url).exit_code, len(engine.seen)) == (0, 40 + (number == signal.SIGKILL))
    assert results() == [[str(number).encode()] for number in range(40)]


def test_manifest_of_format_1_opens_and_a_foreign_one_is_left_alone(engine, client):
    shutil.copytree(Path(__file__).parents[1] / "releases/batch/format-1", ".", dirs_exist_ok=True)
    before = manifest()
    assert (batch(client.url).exit_code, engine.seen, manifest()) == (0, [], before)
    Path("out/manifest.jsonl").write_text('{"audio": "a.wav"}\n')
    assert "Line 1 of out/manifest.jsonl" in str(batch(client.url).exception)
    assert manifest() == [{"audio": "a.wav"}]


def test_files_outside_the_current_folder_and_the_batch_files_are_not_sent(engine, client, tmp_path_factory):
    (secret := tmp_path_factory.mktemp("elsewhere") / "secret").write_bytes(png())
    Path("link").symlink_to(secret)
    Path("own.png").write_bytes(png())
    names = [secret, os.path.relpath(secret), "link", "own.png"]
    write(*({"input": "a", "ref_audio": f"@{name}"} for name in names))
    batch(client.url)
    assert ["is outside" in entry.get("error", "") for entry in manifest()] == [True, True, True, False]
    assert len(engine.seen) == 1


def test_emptied_result_is_fetched_again(client):
    write({"id": "one", "input": "a"})
    batch(client.url)
    Path("out", manifest()[0]["files"][0]).write_bytes(b"")
    batch(client.url)
    assert results() == [[b"a"]]


def test_request_that_timed_out_does_not_overwrite_the_output_of_its_edited_line(engine, start, bucket):
    skip_without(features.INLINE_ASYNC)

    async def speak(request, seen):
        if seen.fields["input"] == "old":
            await opened(late)
        return Response(seen.fields["input"].encode(), media_type="audio/wav")

    late, engine.handlers[SPEECH] = threading.Event(), speak
    client = start(OMNI_SM_S3_PREFIXES="s3://media")
    with local_sagemaker(client.url):
        for text in ("old", "new"):
            write({"id": 1, "input": text, "output": "s3://media/edited.wav"})
            batch("any", "--mode", "async", "--timeout", "2")
        late.set()
        wait_until(lambda: client.metric("omni_sm_requests_total", status="409") == 1, 10)
    assert bucket.get_object(Bucket="media", Key="edited.wav")["Body"].read() == b"new"
