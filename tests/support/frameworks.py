"""`python frameworks.py NAME TEXT FILE` speaks with a framework's defaults, and saves the audio that it yields.

It runs in .venvs/frameworks, and finds the server by OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import asyncio
import sys
import wave


def save(file, rate, channels, samples):
    with wave.open(file, "wb") as sound:
        sound.setparams((channels, 2, rate, 0, "NONE", ""))
        sound.writeframes(samples)


async def livekit(text, file):
    from livekit.plugins import openai

    async with openai.TTS() as tts, tts.synthesize(text) as stream:
        frame = await stream.collect()
    save(file, frame.sample_rate, frame.num_channels, frame.data)


async def pipecat(text, file):
    from pipecat.frames.frames import ErrorFrame, TTSAudioRawFrame, TTSSpeakFrame
    from pipecat.services.openai.tts import OpenAITTSService
    from pipecat.tests.utils import run_test

    service = OpenAITTSService(stop_frame_timeout_s=120)  # a busy CPU may need more than its 3 s
    down, up = await run_test(service, frames_to_send=[TTSSpeakFrame(text)], start_timeout=60)
    assert not (errors := [frame.error for frame in up if isinstance(frame, ErrorFrame)]), errors
    frames = [frame for frame in down if isinstance(frame, TTSAudioRawFrame)]
    save(file, frames[0].sample_rate, frames[0].num_channels, b"".join(frame.audio for frame in frames))


async def litellm(text, file):
    from litellm import speech

    # It has no default model or voice. These are the ones in its manual.
    speech(model="openai/tts-1", voice="alloy", input=text).write_to_file(file)


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    asyncio.run(globals()[name](*arguments))
