"""Generates an image from text, with OpenAI's SDK. Saves image.png."""

import argparse
import base64
from pathlib import Path

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", help="the container, such as http://127.0.0.1:8080")
parser.add_argument("--size", default="512x512")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

client = OpenAI(base_url=f"{args.url}/v1", api_key="unused", max_retries=0)
reply = client.images.generate(
    prompt="a lighthouse at dusk", size=args.size, extra_body={"num_inference_steps": args.steps, "seed": 42}
)
Path("image.png").write_bytes(base64.b64decode(reply.data[0].b64_json))
print("Saved image.png")
