"""Generates a video on an async endpoint, from a JSON request. Saves video.mp4."""

import argparse
import json
import sys
import time
import uuid
from pathlib import Path

import boto3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("endpoint")
parser.add_argument("bucket", help="for the request; the endpoint must be allowed to read it")
parser.add_argument("--size", default="480x320")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

body = {"prompt": "waves on a beach", "size": args.size, "num_frames": 17, "num_inference_steps": args.steps}
s3, key = boto3.client("s3"), f"requests/{uuid.uuid4()}.json"
s3.put_object(Bucket=args.bucket, Key=key, Body=json.dumps(body))
accepted = boto3.client("sagemaker-runtime").invoke_endpoint_async(
    EndpointName=args.endpoint,
    InputLocation=f"s3://{args.bucket}/{key}",
    ContentType="application/json",
    CustomAttributes="route=/v1/videos/sync",  # /v1/videos would leave a job's description in S3, not the video
    InvocationTimeoutSeconds=3600,  # AWS's default is 900
)
print("Waiting for", accepted["OutputLocation"])


def fetch(location):
    bucket, key = location.removeprefix("s3://").split("/", 1)
    try:
        return s3.get_object(Bucket=bucket, Key=key)["Body"].read()
    except s3.exceptions.NoSuchKey:
        return None


deadline = time.monotonic() + 3600
while (result := fetch(accepted["OutputLocation"])) is None:
    if "FailureLocation" in accepted and (failure := fetch(accepted["FailureLocation"])) is not None:
        sys.exit(f"The invocation failed: {failure.decode()}")
    if time.monotonic() > deadline:
        sys.exit("There is no result after an hour.")
    time.sleep(1)
Path("video.mp4").write_bytes(result)
print("Saved video.mp4")
