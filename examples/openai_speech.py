"""Generates speech from text, with OpenAI's SDK. Saves speech.wav."""

import argparse

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", help="the container, such as http://127.0.0.1:8080")
parser.add_argument("--voice", default="vivian")
args = parser.parse_args()

client = OpenAI(base_url=f"{args.url}/v1", api_key="unused", max_retries=0)
model = client.models.list().data[0].id  # the SDK insists on a name here
speech = client.audio.speech.create(model=model, voice=args.voice, input="Hello from SageMaker.", response_format="wav")
speech.write_to_file("speech.wav")
print("Saved speech.wav")
