"""Speaks a text as it is written, interrupts it, and says something else. Saves speech.ulaw, for a telephone."""

import argparse
import asyncio
import json
import sys
from pathlib import Path

from omni_sm_serve import aws

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", help="an endpoint's name or a container's URL")
parser.add_argument("--voice", default="vivian")
args = parser.parse_args()

ANSWER = "We open at nine. On Sundays we are closed. On other days, we close at six. Is there anything else?"


async def send(socket, kind, **fields):
    await socket.send(json.dumps({"type": kind, **fields}))


async def write(socket, text):
    """Stands in for a language model, which writes a few letters at a time."""
    for word in text.split():
        await send(socket, "input.text", text=f"{word} ")
        await asyncio.sleep(0.05)
    await send(socket, "input.done")


async def listen(socket, until):
    """Returns the audio up to a message of this type. A real agent would play it as it comes."""
    audio = bytearray()
    while (frame := await socket.receive()) is not None:
        if isinstance(frame, bytes):
            audio += frame
            continue
        print(message := json.loads(frame))
        if message["type"] == "error":
            sys.exit(message["message"])
        if message["type"] == until:
            return audio
    sys.exit("The socket closed early.")


async def talk():
    async with aws.AsyncClient(args.target).connect("/v1/audio/speech/stream") as socket:
        await send(socket, "session.config", voice=args.voice, response_format="ulaw", stream_audio=True)
        writing = asyncio.create_task(write(socket, ANSWER))
        heard = await listen(socket, until="audio.done")

        # The caller speaks up after the first sentence. Stop the text first, and drop the audio that is on its way.
        writing.cancel()
        await send(socket, "input.cancel")
        await listen(socket, until="input.cancelled")

        await write(socket, "Sorry, go ahead.")
        return heard + await listen(socket, until="session.done")


Path("speech.ulaw").write_bytes(asyncio.run(talk()))
print("Saved speech.ulaw")
