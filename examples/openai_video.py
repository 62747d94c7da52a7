"""Runs a video job with a LoRA adapter, with OpenAI's SDK. Saves video.mp4."""

import argparse
import sys

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", help="the container, such as http://127.0.0.1:8080")
parser.add_argument("adapter", help="the name of a folder under adapters/ in the model")
parser.add_argument("--size", default="480x320")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

client = OpenAI(base_url=f"{args.url}/v1", api_key="unused", max_retries=0)
job = client.videos.create_and_poll(
    prompt="waves on a beach",
    size=args.size,
    extra_body={"lora": {"name": args.adapter}, "num_frames": 17, "num_inference_steps": args.steps, "seed": 42},
)
if job.status != "completed":
    sys.exit(f"The job failed: {job.error}")
client.videos.download_content(job.id).write_to_file("video.mp4")
client.videos.delete(job.id)
print("Saved video.mp4")
