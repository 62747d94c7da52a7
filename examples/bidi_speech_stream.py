"""Sends text and receives speech on one bidirectional stream. Saves speech.pcm (16-bit mono). Needs Python 3.12."""

import argparse
import asyncio
import json
import sys
from pathlib import Path

from aws_sdk_sagemaker_runtime_http2 import models
from aws_sdk_sagemaker_runtime_http2.client import AsyncSageMakerRuntimeHTTP2Client
from aws_sdk_sagemaker_runtime_http2.config import AsyncSageMakerRuntimeHTTP2Config
from smithy_http.aio.crt import AWSCRTHTTPClient

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("endpoint")
parser.add_argument("--voice", default="vivian")
args = parser.parse_args()


async def speak():
    config = await AsyncSageMakerRuntimeHTTP2Config.resolve(transport=AWSCRTHTTPClient())
    # The client leaves out the port that AWS uses for these streams.
    config.endpoint_uri = config.endpoint_uri or f"https://runtime.sagemaker.{config.region}.amazonaws.com:8443"
    stream = await AsyncSageMakerRuntimeHTTP2Client(config).invoke_endpoint_with_bidirectional_stream(
        models.InvokeEndpointWithBidirectionalStreamInput(
            endpoint_name=args.endpoint,
            model_invocation_path="v1/audio/speech/stream",  # SageMaker refuses a leading slash
        )
    )
    for message in (
        {"type": "session.config", "voice": args.voice, "response_format": "pcm"},
        {"type": "input.text", "text": "Hello from SageMaker."},
        {"type": "input.done"},
    ):
        part = models.RequestPayloadPart(bytes_=json.dumps(message).encode(), data_type="UTF8")
        await stream.input_stream.send(models.RequestStreamEventPayloadPart(part))

    audio, last = bytearray(), None
    _, output = await stream.await_output()
    async for event in output:
        if event.value.data_type != "UTF8":
            audio += event.value.bytes_
            continue
        message = json.loads(event.value.bytes_)
        print(message)
        if (last := message["type"]) in ("session.done", "error"):
            break
    await stream.close()
    return audio if last == "session.done" else None


# With a wrong address or certificate the client waits for ever, so always set a deadline.
audio = asyncio.run(asyncio.wait_for(speak(), 120))
if not audio:
    sys.exit("The speech did not arrive whole.")
Path("speech.pcm").write_bytes(audio)
print("Saved speech.pcm")
