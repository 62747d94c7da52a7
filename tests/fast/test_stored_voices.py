import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import OpenAI

from omni_sm_serve.gateway.voices import engine_cache
from omni_sm_serve.protocol import limits
from omni_sm_serve.store import async_store, open_store, records
from tests.support.media import b64, wav
from tests.support.servers import error_of, wait_until
from tests.support.speech import say
from tests.support.stateful_engine import SPEECH, VOICES, SpeechEngine

OLD, NEW = wav(1, 8000), wav(1.5, 8000)
FRESH_SECONDS = 0.2


@pytest.fixture
def soon_stale(monkeypatch):
    monkeypatch.setattr(limits, "VOICE_FRESH_SECONDS", FRESH_SECONDS)


@pytest.fixture
def pair(instance, location):
    return instance(SpeechEngine, location), instance(SpeechEngine, location)


def upload(client, name, sample=OLD, **fields):
    return client.invoke(VOICES, {"name": name, "consent": "c-1", "audio_sample": b64(sample), **fields})


def speak(client, voice):
    return client.invoke(SPEECH, {"input": "Hi.", "voice": voice})


def delete(client, name):
    return client.invoke(f"{VOICES}/{name}", attributes="method=DELETE")


def test_voice_is_uploaded_listed_used_replaced_and_deleted_on_any_instance(pair, soon_stale):
    one, other = pair
    assert speak(other, "anna").status_code == 400
    described = upload(one, " Anna ", ref_text="Hello.").json()["voice"]
    assert described.items() >= {"name": "Anna", "consent": "c-1", "ref_text": "Hello.", "file_size": len(OLD)}.items()
    assert speak(other, "anna").content == speak(other, {"id": "ANNA"}).content == OLD
    assert [dict(seen.parts)["ref_text"] for seen in other.engine.seen if seen.parts] == ["Hello."]
    listing = other.get(VOICES).json()
    assert (listing["voices"], listing["uploaded_voices"]) == (["anna", "ryan"], [described])

    assert upload(other, "anna", NEW, overwrite=True).status_code == 200
    assert speak(other, "anna").content == NEW
    time.sleep(FRESH_SECONDS)
    assert speak(one, "anna").content == NEW

    assert delete(one, "Anna").json()["success"]
    assert speak(one, "anna").status_code == 400
    time.sleep(FRESH_SECONDS)
    assert speak(other, "anna").status_code == 400
    assert "not found" in error_of(delete(other, "anna"), 404)
    wait_until(lambda: list(one.engine.voices) == list(other.engine.voices) == ["ryan"])


@pytest.mark.parametrize("name", ["Zoë & co. 100%?", "語" * 256, "..a", "a~b#c"])
def test_any_printable_name_works(pair, name, soon_stale):
    assert upload(pair[0], name).json()["voice"]["name"] == name
    assert speak(pair[1], name.replace("ë", "e\u0308")).content == OLD
    assert upload(pair[1], name, NEW, overwrite=True).status_code == 200
    wait_until(lambda: list(pair[1].engine.voices.values()) == [b"Ryan", NEW])


def test_refused_upload_replaces_nothing(instance, location):
    client = instance(SpeechEngine, location)
    upload(client, "anna")
    for fields, said in (
        ({"audio_sample": None, "speaker_embedding": []}, "non-empty list"),
        ({"audio_sample": None}, "either audio_sample or speaker_embedding"),
        ({"speaker_embedding": [1]}, "either audio_sample or speaker_embedding"),
        ({"audio_sample": b64(wav(0.5))}, "too short"),
        ({"consent": " "}, "needs consent"),
    ):
        assert said in error_of(upload(client, "anna", **fields), 400)
    for name in ("a/b", "..", "a\nb", "a" * 257):
        assert "printable characters" in error_of(upload(client, name), 400)
    assert speak(instance(SpeechEngine, location), "anna").content == OLD


def test_each_item_of_a_batch_gets_its_voice(pair):
    upload(pair[0], "anna"), upload(pair[0], "bo", NEW)
    batch = {"voice": "anna", "items": [{"input": "a"}, {"input": "b", "voice": "bo"}]}
    results = pair[1].invoke(f"{SPEECH}/batch", batch).json()["results"]
    assert [result["audio_data"] for result in results] == [b64(OLD), b64(NEW)]


def test_open_socket_follows_its_voice_from_the_next_sentence(pair, soon_stale):
    one, other = pair
    with other.socket(f"{SPEECH}/stream") as websocket:
        assert "Invalid voice" in say(websocket, {"voice": {"id": "Anna"}}, "Hi.")[0][1]["message"]
        upload(one, "anna")
        assert say(websocket, "Hi.")[1] == OLD
        upload(one, "anna", NEW, overwrite=True)
        time.sleep(FRESH_SECONDS)
        assert say(websocket, "Hi.")[1] == NEW
        delete(one, "anna")
        time.sleep(FRESH_SECONDS)
        assert say(websocket, "Hi.")[1] == b""
        wait_until(lambda: list(other.engine.voices) == ["ryan"])


def test_callers_neither_see_nor_use_the_names_of_copies(instance, tmp_path):
    client = instance(SpeechEngine, str(tmp_path))
    upload(client, "anna")
    said = "Invalid voice 'bo'. GET /v1/audio/voices lists the voices."
    assert error_of(speak(client, "bo"), 400) == said
    batch = {"items": [{"input": "a", "voice": "anna"}, {"input": "b", "voice": "bo"}]}
    assert [item.get("error") for item in client.invoke(f"{SPEECH}/batch", batch).json()["results"]] == [None, said]
    with client.socket(f"{SPEECH}/stream") as websocket:
        assert say(websocket, {"voice": "bo"}, "Hi.")[0][1]["message"].endswith(said)
    assert "Unknown voice" in error_of(speak(client, list(client.engine.voices)[1].upper()), 400)


def test_the_models_own_voices_stay_unless_one_was_stored_under_another_model(instance, bucket):
    client = instance(SpeechEngine, bucket.store)
    assert "model's own" in error_of(upload(client, "Ryan"), 400)
    assert "model's own" in error_of(delete(client, "ryan"), 400)
    upload(client, "anna")

    class WithAnna(SpeechEngine):
        def __init__(self):
            super().__init__()
            self.voices |= {"anna": b"Anna", "left~" + "0" * 24: b"of an earlier gateway"}

    later = instance(WithAnna, bucket.store)
    wait_until(lambda: list(later.engine.voices) == ["ryan", "anna"])
    assert speak(later, "anna").content == OLD
    bucket.weather.before = lambda *_: (503, "SlowDown")
    assert speak(later, "ryan").content == b"Ryan"


def test_voice_in_use_costs_few_calls_to_s3(instance, bucket):
    upload(instance(SpeechEngine, bucket.store), "anna")
    client = instance(SpeechEngine, bucket.store)
    bucket.weather.clear()
    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: speak(client, "anna").content, range(64))) == {OLD}
    assert len(bucket.weather.calls) <= 1 + (time.monotonic() - began) // 3


def test_ten_thousand_voices_are_paged_and_the_engine_holds_few(instance, tmp_path, monkeypatch):
    monkeypatch.setattr(engine_cache, "MAX_CACHED_VOICES", 3)
    names = [f"v{index:05}" for index in range(10_000)]
    (tmp_path / "voices").mkdir()
    for name in names:
        voice = records.Voice(revision="r", name=name, consent="c", created_at=0, mime_type="audio/wav", file_size=6)
        (tmp_path / records.voice_key(name)).write_bytes(records.pack(voice, name.encode()))
    client = instance(SpeechEngine, str(tmp_path))
    assert list(client.engine.voices) == ["ryan"]
    first = client.get(VOICES).json()
    assert (first["voices"], first["has_more"], first["last_id"]) == (["ryan", *names[:100]], True, names[99])
    last = client.invoke(f"{VOICES}?limit=1000&after={names[-1001]}", attributes="method=GET").json()
    assert (last["voices"], last["has_more"]) == (names[-1000:], False)
    assert "limit takes 1 to 1000" in error_of(client.get(f"{VOICES}?limit=0"), 400)
    with ThreadPoolExecutor(12) as pool:  # more at once than the engine may keep
        assert list(pool.map(lambda name: speak(client, name).text, names[::200])) == names[::200]
    wait_until(lambda: len(client.engine.voices) == 1 + 3)


def test_short_page_reads_few_records(instance, bucket):
    client = instance(SpeechEngine, bucket.store)
    for name in "abcde":
        upload(client, name)
    bucket.weather.clear()
    assert client.get(f"{VOICES}?limit=1").json()["last_id"] == "a"
    assert sum("/voices/" in path for _, path in bucket.weather.calls) == 2


def test_of_two_writers_of_one_name_all_instances_agree_on_one(pair, soon_stale):
    with ThreadPoolExecutor(8) as pool:
        turns = [(pair[index % 2], wav(1 + index / 10, 8000), str(index)) for index in range(8)]
        replies = list(pool.map(lambda turn: upload(turn[0], "anna", turn[1], ref_text=turn[2], overwrite=True), turns))
    assert {reply.status_code for reply in replies} == {200}
    time.sleep(FRESH_SECONDS)
    (listed,) = pair[0].get(VOICES).json()["uploaded_voices"]
    assert speak(pair[0], "anna").content == speak(pair[1], "anna").content == turns[int(listed["ref_text"])][1]


def test_store_that_is_down_gives_errors_and_no_stale_voice(instance, bucket, soon_stale):
    client = instance(SpeechEngine, bucket.store)
    upload(client, "anna")
    bucket.weather.before = lambda *_: (500, "InternalError")
    time.sleep(FRESH_SECONDS)
    for reply in (speak(client, "anna"), upload(client, "anna", NEW), delete(client, "anna"), client.get(VOICES)):
        assert "InternalError" in error_of(reply, 502)
    bucket.weather.clear()
    assert speak(client, "anna").content == OLD


@pytest.mark.parametrize("is_deleted", [False, True])
def test_write_that_timed_out_cannot_undo_a_later_one(instance, bucket, monkeypatch, is_deleted):
    client, go, arrived = instance(SpeechEngine, bucket.store), threading.Event(), threading.Event()
    monkeypatch.setattr(limits, "STORE_SECONDS", 0.5)
    bucket.weather.before = lambda method, _: method == "PUT" and go.wait(20) and None
    assert "OMNI_SM_STORE" in error_of(upload(client, "anna"), 504)
    monkeypatch.undo()
    bucket.weather.clear()
    assert upload(client, "anna", NEW).status_code == 200
    if is_deleted:
        assert delete(client, "anna").status_code == 200
    bucket.weather.after = lambda *_: arrived.set()
    go.set()
    assert arrived.wait(10)
    reply = speak(instance(SpeechEngine, bucket.store), "anna")
    assert reply.status_code == 400 if is_deleted else reply.content == NEW


def test_delete_that_meets_an_upload_says_that_it_deleted(instance, bucket):
    one, other = instance(SpeechEngine, bucket.store), instance(SpeechEngine, bucket.store)

    upload(one, "anna", NEW)

    def upload_first(method, _):
        if method == "PUT":
            bucket.weather.clear()
            upload(other, "anna", overwrite=True)

    bucket.weather.before = upload_first
    assert delete(one, "anna").status_code == 200
    assert one.get(VOICES).json()["voices"] == ["ryan"]


def test_deleted_voices_leave_no_sample_and_fill_no_page(instance, tmp_path):
    client = instance(SpeechEngine, str(tmp_path))
    for name in "abcd":
        upload(client, name, ref_text="Private.")
    for name in "acd":
        delete(client, name)
    page = client.get(f"{VOICES}?limit=1").json()
    assert (page["voices"], page["has_more"]) == (["b", "ryan"], False)
    assert sum(b"Private." in file.read_bytes() for file in tmp_path.glob("voices/*!*")) == 1


def test_outage_while_the_engine_comes_up_is_waited_out(instance, bucket, monkeypatch):
    monkeypatch.setattr(limits, "STORE_SECONDS", 0.3)
    monkeypatch.setattr(async_store, "RETRY_SECONDS", 0.01)
    stalls = [1]
    bucket.weather.before = lambda _, path: "/voices/" in path and stalls and time.sleep(stalls.pop())
    assert speak(instance(SpeechEngine, bucket.store), "ryan").content == b"Ryan"
    assert not stalls


def test_write_whose_answer_was_lost_is_a_success(instance, bucket):
    errors = {"PUT": (500, "X")}
    bucket.weather.after = lambda method, _: errors.pop(method, None)
    client = instance(SpeechEngine, bucket.store)
    for change in (upload, delete):
        assert not errors
        errors["PUT"] = (500, "X")
        assert change(client, "anna").status_code == 200
    assert not errors


def test_unreadable_voice_is_named_and_spoils_no_other(instance, tmp_path):
    client, store = instance(SpeechEngine, str(tmp_path)), open_store(str(tmp_path))
    voice = records.Voice(revision="r", name="zoe", consent="c", created_at=0, mime_type="audio/wav", file_size=3)
    voice.ref_text = "long " * 9000
    store.write(records.voice_key("zoe"), records.pack(voice, b"Zoe"), None)
    cut = store.read(records.voice_key("zoe")).data[:-1]
    for name, data in (("a", b""), ("b", json.dumps({"format": 99}).encode() + b"\n"), ("c", cut)):
        store.write(records.voice_key(name), data, None)
    assert "damaged" in error_of(speak(client, "a"), 502)
    assert "later release" in error_of(speak(client, "b"), 502)
    assert "damaged" in error_of(speak(client, "c"), 502)
    assert client.get(f"{VOICES}?limit=1").json()["voices"] == ["ryan", "zoe"]
    assert delete(client, "a").status_code == upload(client, "b", overwrite=True).status_code == 200


@pytest.mark.parametrize("has_store", [False, True])
def test_name_is_not_given_other_content_unless_that_is_asked_for(instance, tmp_path, has_store):
    client = instance(SpeechEngine, str(tmp_path) if has_store else "")
    assert [upload(client, name).status_code for name in ("anna", "Anna")] == [200, 200]
    for other in ({"sample": NEW}, {"ref_text": "Hi."}, {"sample": NEW, "overwrite": "false"}):
        assert "overwrite=true" in error_of(upload(client, "ANNA", **other), 409)
    assert "true or false" in error_of(upload(client, "anna", NEW, overwrite="please"), 400)
    assert speak(client, "anna").content == OLD
    assert upload(client, "anna", NEW, overwrite="true").status_code == 200
    assert speak(client, "anna").content == NEW
    delete(client, "anna")
    assert upload(client, "anna").status_code == 200


@pytest.mark.parametrize("has_store", [False, True])
def test_of_many_uploads_of_a_new_name_one_wins(instance, tmp_path, has_store):
    client = instance(SpeechEngine, str(tmp_path) if has_store else "")
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda index: upload(client, "anna", ref_text=str(index)), range(6))
    assert sorted(reply.status_code for reply in replies) == [200, *[409] * 5]


def test_deleted_voices_cost_a_page_no_reads_and_an_unknown_one_no_write(instance, bucket):
    client = instance(SpeechEngine, bucket.store)
    for name in "abcdefgh":
        upload(client, name)
    delete(client, "a"), delete(client, "b")
    bucket.weather.clear()
    assert client.get(f"{VOICES}?limit=2").json()["voices"] == ["c", "d", "ryan"]
    assert sum("/voices/" in path for _, path in bucket.weather.calls) == 3
    assert [delete(client, name).status_code for name in ("nobody", "a")] == [404, 404]
    assert "PUT" not in {method for method, _ in bucket.weather.calls}


def test_long_texts_are_refused_and_those_of_the_last_release_are_cut_in_the_list(instance, tmp_path):
    client, store = instance(SpeechEngine, str(tmp_path)), open_store(str(tmp_path))
    assert "the limit is 1,000" in error_of(upload(client, "anna", consent="c " * 501), 413)
    voice = records.Voice(revision="r", name="b", consent="c" * 900_000, created_at=0, mime_type="a/b", file_size=1)
    store.write(records.voice_key("b"), records.pack(voice, b"B"), None)
    assert client.get(VOICES).json()["uploaded_voices"][0]["consent"] == "c" * 1000
    assert speak(client, "b").content == b"B"


def test_openais_sdk_gets_the_id_and_name_of_a_new_voice(instance, tmp_path):
    client = instance(SpeechEngine, str(tmp_path))
    with OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0) as sdk:
        if not hasattr(sdk.audio, "voices"):
            pytest.skip("The SDK that our lowest dependencies allow has no voices.")
        voice = sdk.audio.voices.create(name="Anna", consent="c", audio_sample=("anna.wav", OLD))
    assert (voice.id, voice.name, speak(client, {"id": voice.id}).content) == ("Anna", "Anna", OLD)
