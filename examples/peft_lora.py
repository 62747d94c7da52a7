"""Renders the same prompt and seed without and with a LoRA adapter. Saves base.png and adapted.png."""

import argparse
import base64
import json
from pathlib import Path

import boto3
from botocore.config import Config

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("endpoint")
parser.add_argument("adapter", help="the name of a folder under adapters/ in the model")
parser.add_argument("--size", default="512x512")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

runtime = boto3.client("sagemaker-runtime", config=Config(read_timeout=70, retries={"total_max_attempts": 1}))
body = {"prompt": "a lighthouse at dusk", "size": args.size, "num_inference_steps": args.steps, "seed": 42}
for file, choice in (("base.png", {}), ("adapted.png", {"lora": args.adapter})):
    reply = runtime.invoke_endpoint(
        EndpointName=args.endpoint,
        ContentType="application/json",
        CustomAttributes="route=/v1/images/generations",
        Body=json.dumps(body | choice),
    )
    Path(file).write_bytes(base64.b64decode(json.load(reply["Body"])["data"][0]["b64_json"]))
    print("Saved", file)
