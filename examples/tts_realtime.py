"""Generates speech from text on a realtime endpoint. Saves speech.wav."""

import argparse
import json
from pathlib import Path

import boto3
from botocore.config import Config

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("endpoint")
parser.add_argument("--voice", default="vivian")
args = parser.parse_args()

# By default boto3 gives up after 60 s and sends the request again, so the model would do the work twice.
runtime = boto3.client("sagemaker-runtime", config=Config(read_timeout=70, retries={"total_max_attempts": 1}))
reply = runtime.invoke_endpoint(
    EndpointName=args.endpoint,
    ContentType="application/json",
    CustomAttributes="route=/v1/audio/speech",
    Body=json.dumps({"input": "Hello from SageMaker.", "voice": args.voice}),
)
Path("speech.wav").write_bytes(reply["Body"].read())
print("Saved speech.wav")
