"""What the engine leaves in the log. The shared `video` has VLLM_LOGGING_LEVEL set, and the others have not."""

import json
import re
import secrets

import pytest

from tests.support.media import data_url, wav
from tests.support.servers import wait_until
from tests.support.tiers import on

PICTURE = {"prompt": "a red fox", "size": "96x64", "num_inference_steps": 2}
VIDEO = PICTURE | {"num_frames": 9}
REQUESTS = {
    "image": ("/v1/images/generations", PICTURE),
    "tts-base": ("/v1/audio/speech", {"input": "Hello.", "ref_audio": data_url(wav(), "audio/wav"), "ref_text": "Hi."}),
    "omni": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello."}]}),
}

pytestmark = pytest.mark.newest


def lines_of(client, route, body, status=200):
    """Returns a request's id, and the engine's lines up to the line of a later request that the engine answers."""
    request_id, begin = secrets.token_hex(4), client.server.log.stat().st_size
    reply = client.invoke(route, body, headers={"X-Amzn-SageMaker-Inference-Id": request_id})
    assert reply.status_code == status, reply.text
    client.get("/version", headers={"X-Request-Id": f"after-{begin}"})
    wait_until(lambda: f'"after-{begin}"' in client.server.log.read_text())
    lines = client.server.log.read_bytes()[begin:].decode().splitlines()
    ours = [line for line in lines if '"message":"request"' in line]
    assert [json.loads(line)["id"] for line in ours].count(request_id) == 1
    return request_id, [line for line in lines if line not in ours]


@pytest.mark.parametrize("model", [on(name) for name in REQUESTS])
def test_good_request_leaves_no_line_of_the_engines_and_its_metrics_stay(served, model):
    client = served(model)
    lines_of(client, *REQUESTS[model])  # the first of its kind may get a warning
    before = client.metric("vllm_omni:requests_success_total")
    assert lines_of(client, *REQUESTS[model])[1] == []
    assert client.metric("vllm_omni:requests_success_total") > before


@pytest.mark.model("video")
def test_level_brings_the_engines_lines_back_with_our_id(served):
    request_id, lines = lines_of(served("video"), "/v1/videos/sync", VIDEO)
    assert [line for line in lines if "[stats.py:" in line and f"[id={request_id}]" in line]


@pytest.mark.model("video")
def test_failure_in_a_stage_is_found_by_our_id(served):
    body = VIDEO | {"extra_params": {"sample_solver": "none"}}
    request_id, lines = lines_of(served("video"), "/v1/videos/sync", body, 400)
    found = "\n".join(line for line in lines if request_id in line)
    assert "The pipeline refused a request." in found
    assert re.search(r"ERROR .* Diffusion request \S+ failed: Invalid sample_solver", found)
    assert re.search(rf"ERROR .* \[id={request_id}\] .* Invalid sample_solver", found)
