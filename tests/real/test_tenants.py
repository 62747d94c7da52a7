"""Tenants on the real engine: adapters from S3, hooks and links, and voices, jobs and usage without a store."""

import json
import time
from pathlib import Path

import httpx
import pytest

from omni_sm_serve import aws
from omni_sm_serve.errors import InvocationError
from omni_sm_serve.protocol import limits
from tests.real.test_speech import HELLO, SPEECH, VOICES, noise
from tests.support.media import b64, distance, frames_of, pixels, sound_of
from tests.support.sagemaker import BUCKET, local_s3
from tests.support.servers import error_of, wait_until

IMAGES, JOBS, CHAT = "/v1/images/generations", "/v1/videos", "/v1/chat/completions"


def logged_line(server, request_id):
    def line():
        return next((it for it in server.log.read_text().splitlines() if f'"id":"{request_id}"' in it), None)

    return json.loads(wait_until(line))


def test_each_tenant_draws_with_its_own_adapter_from_s3_and_gets_a_link_to_a_marked_image(launch, models):
    body = {"prompt": "a fox", "size": "128x128", "num_inference_steps": 2, "seed": 0}
    settings = {
        "OMNI_SM_ADAPTERS": f"s3://{BUCKET}/adapters",
        "OMNI_SM_STORE": f"s3://{BUCKET}/store",
        "OMNI_SM_HOOKS": str(Path(__file__).parents[2] / "examples/hooks/watermark.py"),
    }
    with local_s3() as s3, launch("image", **settings) as server:

        def upload(tenant, source):
            for file in (models / "image/adapters" / source).glob("adapter_*"):
                s3.upload_file(str(file), BUCKET, f"adapters/tenants/{tenant}/style/{file.name}")

        def draw(tenant, **fields):
            return pixels(b64(aws.Client(server.url, tenant=tenant).invoke(IMAGES, body | fields).media[0].data))

        server.wait_until_ready(550)
        upload("a", "ink")
        upload("b", "oil")
        assert (
            distance(draw("a", lora="style"), draw("a", lora="ink")) == 0 < distance(draw("a"), draw("a", lora="ink"))
        )
        assert distance(draw("b", lora="style"), draw("b", lora="oil")) == 0
        with pytest.raises(InvocationError, match="404"):
            draw("c", lora="style")
        upload("a", "oil")
        time.sleep(limits.ADAPTER_FRESH_SECONDS)
        result = aws.Client(server.url, tenant="a").invoke(IMAGES, body | {"lora": "style", "response_format": "url"})
        linked = pixels(b64(httpx.get(result.documents[0]["data"][0]["url"], trust_env=False).content))
        assert distance(linked, draw("a", lora="oil")) == 0
        unmarked, marked = (abs(linked - draw("b", lora="oil"))[rows].any() for rows in (slice(100), slice(100, None)))
        assert (unmarked, marked) == (False, True)
        line = logged_line(server, result.request_id)
        assert line["usage"] == result.usage == {"images": 1, "pixels": 128 * 128, "steps": 2}
        assert (line["tenant"], line["adapter_version"]) == ("a", result.adapter_version)


@pytest.mark.newest
@pytest.mark.model("tts-base")
def test_tenants_voice_is_its_own_without_a_store(served):
    client, clip = served("tts-base"), noise(5)
    acme = aws.Client(client.url, tenant="acme")
    acme.invoke(VOICES, {"name": "secret", "consent": "c", "audio_sample": clip["ref_audio"], "ref_text": "Hi."})
    whole = acme.invoke(SPEECH, HELLO | {"voice": "secret"})
    rate, samples = sound_of(whole.media[0].data)
    assert (whole.usage["characters"], whole.usage["audio_seconds"]) == (12, round(len(samples) / rate, 3))
    for how in ("audio", "sse"):
        streamed = acme.invoke_stream(SPEECH, HELLO | {"voice": "secret", "stream_format": how})
        usage = logged_line(client.server, streamed.request_id)["usage"]
        assert usage["audio_seconds"] == round(len(sound_of(streamed.media[0].data)[1]) / rate, 3)
    assert usage["output_tokens"] == whole.usage["output_tokens"]
    for other in ("tenant=other", ""):
        assert "secret" not in client.invoke(VOICES, attributes=f"method=GET,{other}").text
        assert "secret" not in error_of(client.invoke(SPEECH, HELLO | {"voice": "nobody"}, attributes=other), 400)
        assert error_of(client.invoke(SPEECH, HELLO | {"voice": "secret"}, attributes=other), 400)
        assert error_of(client.invoke(f"{VOICES}/secret", attributes=f"method=DELETE,{other}"), 404)
    acme.invoke(f"{VOICES}/secret", attributes="method=DELETE")


@pytest.mark.newest
@pytest.mark.model("video")
def test_tenants_job_is_its_own_without_a_store(served):
    client = served("video")
    body = {"prompt": "secret", "size": "96x64", "num_frames": 9, "num_inference_steps": 20}
    job = aws.Client(client.url, tenant="acme").submit(JOBS, body)
    for other in ("tenant=other", ""):
        assert "secret" not in client.invoke(JOBS, attributes=f"method=GET,{other}").raise_for_status().text
        assert error_of(client.invoke(f"{JOBS}/{job.id}", attributes=f"method=DELETE,{other}"), 404)
    result = job.result()
    assert frames_of(result.media[0].data).shape == (9, 64, 96, 3)
    line = logged_line(client.server, job.id)
    assert line["usage"] == result.usage == {"frames": 9, "pixels": 9 * 64 * 96, "steps": 20}
    assert (line["tenant"], line["engine_share_ms"] > 0) == ("acme", True)


@pytest.mark.model("omni")
def test_tenants_chat_is_counted_whole_and_streamed(served):
    client, body = served("omni"), {"messages": [{"role": "user", "content": "Hello."}]}
    acme = aws.Client(client.url, tenant="acme")
    for result in (acme.invoke(CHAT, body), acme.invoke_stream(CHAT, body)):
        usage, (rate, samples) = logged_line(client.server, result.request_id)["usage"], sound_of(result.media[0].data)
        assert usage["audio_seconds"] == round(len(samples) / rate, 3)
        assert min(usage["input_tokens"], usage["output_tokens"]) > 0
        assert all(document["choices"] for document in result.documents)
