"""Qwen2.5-Omni with its three stages (`omni`), and a model that takes adapters (`text`)."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from omni_sm_serve.engine_info import engine_version
from tests.real.test_suites import BENCH, SMOKE, passed_entries
from tests.support.adapters import write_safetensors
from tests.support.media import data_url, sound_of, wav
from tests.support.sagemaker import local_sagemaker, runtime_client
from tests.support.servers import error_of

only_on_0_28 = pytest.mark.skipif(
    engine_version() != "0.28.0", reason="0.30 does not start `text`, and puts omni's text and audio in one choice"
)

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello."}]}


def choices_for(client, **fields):
    reply = client.invoke(CHAT, HELLO | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def text_for(client, **fields):
    return choices_for(client, **fields)[0]["message"]["content"]


@pytest.mark.model("omni")
def test_omni_starts_with_lora_on_and_refuses_adapters(served):
    client = served("omni")
    assert "warm-up on" not in client.server.log.read_text()
    assert "takes no adapters" in error_of(client.invoke(CHAT, HELLO | {"lora": "ink"}), 400)


@pytest.mark.model("omni")
def test_omni_streams_text_and_audio_through_sagemaker(served):
    client = served("omni")
    content = [{"type": "audio_url", "audio_url": {"url": data_url(wav(), "audio/wav")}}]
    body = {"messages": [{"role": "user", "content": content}]}
    with local_sagemaker(client.url):
        reply = runtime_client().invoke_endpoint_with_response_stream(
            EndpointName="omni", ContentType="application/json", Body=json.dumps(body | {"stream": True})
        )
        text = b"".join(event["PayloadPart"]["Bytes"] for event in reply["Body"])
    said = {"text": [], "audio": []}
    for event in map(json.loads, re.findall(rb"^data: (\{.*)", text, re.MULTILINE)):
        said[event["modality"]] += [choice["delta"].get("content") or "" for choice in event["choices"]]
    assert "".join(said["text"]) == text_for(client, **body)
    assert sound_of(base64.b64decode(max(said["audio"], key=len)))[1].std() > 0


@pytest.mark.model("omni")
def test_omni_takes_a_bound_for_each_stage(served):
    """Without a penalty, such a list kills the talker."""
    client = served("omni")

    def samples(tokens):
        *_, speech = choices_for(client, sampling_params_list=[{"max_tokens": 4}, {"max_tokens": tokens, "seed": 1}])
        return len(sound_of(base64.b64decode(speech["message"]["audio"]["data"]))[1])

    assert samples(8) == 2 * samples(4)


@only_on_0_28
@pytest.mark.model("omni")
def test_omni_passes_its_suite(served):
    (smoke,), (bench,) = passed_entries("smoke", SMOKE, "omni", served), passed_entries("bench", BENCH, "omni", served)
    assert smoke["checks"][-1]["measured"].endswith("s at 24000 Hz")
    measured = {check["name"]: check["measured"] for check in bench["checks"]}
    assert measured["output_tps"] == pytest.approx(8 * measured["rps"])


def register(client, folder, layer, rank):
    prefix = f"base_model.model.model.{layer}"
    shapes = {f"{prefix}.lora_A.weight": [rank, 32], f"{prefix}.lora_B.weight": [32, rank]}
    write_safetensors(folder / "adapter_model.safetensors", shapes)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [layer.rpartition(".")[2]]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return client.post("/adapters", json={"name": folder.name, "src": str(folder)})


@only_on_0_28
@pytest.mark.model("text")
def test_text_model_takes_an_adapter_whole_or_not_at_all(served, models):
    client, folder = served("text"), models / "text" / "later"
    base, adapted = text_for(client), text_for(client, model="pirate")
    assert base != adapted == text_for(client, lora="pirate")
    assert "rank 32" in error_of(register(client, folder / "large", "layers.0.self_attn.o_proj", 32), 400)
    for index, layer in enumerate(["layers.0.self_attn.w_out", "layers.0.attention.o_proj", "decoder.o_proj"]):
        assert layer in error_of(register(client, folder / f"alien-{index}", layer, 8), 400)
    error_of(client.invoke(CHAT, HELLO | {"model": "large"}), 404)
    assert register(client, folder / "query", "layers.0.self_attn.q_proj", 8).status_code == 200
    assert text_for(client, model="query")
    assert (text_for(client), text_for(client, model="pirate")) == (base, adapted)


@only_on_0_28
@pytest.mark.model("text")
def test_text_model_explains_its_refusals(served):
    client = served("text")
    for route in ("/v1/completions", "/v1/responses", "/v1/messages"):
        assert f"cannot serve {route}" in error_of(client.invoke(route, {"prompt": "a"}), 400)
    assert f"route={CHAT}" in error_of(client.invoke(None, {"prompt": "a"}), 400)
    too_long = {"messages": [{"role": "user", "content": "a" * 9000}], "stream": True}
    assert "4096 tokens" in error_of(client.invoke(CHAT, too_long), 400)


@only_on_0_28
@pytest.mark.model("text")
def test_text_model_waits_its_turn_in_the_gateway(served):
    client = served("text")
    before = client.metric("omni_sm_queue_wait_seconds_count")
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda _: text_for(client), range(6)))) == 1
    assert client.metric("omni_sm_queue_wait_seconds_count") == before + 6


@only_on_0_28
@pytest.mark.model("text")
@pytest.mark.ends_engine
def test_text_model_whose_stage_is_killed_names_it_in_the_last_line(served):
    server = served("text").server
    family = psutil.Process(server.process.pid).children(recursive=True)
    (stage,) = (process for process in family if "stage0" in " ".join(process.cmdline()))
    stage.kill()
    assert server.process.wait(90) == 1
    assert "Stage 0 " in server.last_message()
