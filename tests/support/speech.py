"""A fake speech model whose sound tells its text, and a caller of the speech socket."""

import io
import json
import re
import wave
from dataclasses import replace

import av
import numpy as np
from starlette.responses import Response, StreamingResponse

from omni_sm_serve.engine_info import Abilities
from tests.support.fake_engine import AUTOREGRESSIVE
from tests.support.media import b64

SPEECH, VOICES, RATE = "/v1/audio/speech", "/v1/audio/voices", 24000
SPEAKER = replace(AUTOREGRESSIVE, main_route=SPEECH, abilities=Abilities(("audio",), voice_source="built_in"))
CHAPTER = " ".join(f"Sentence {number} goes on for a while, and then it has come to its end." for number in range(30))


def tone(text):
    """Returns half a second at a pitch that tells the text's first number. It ends far from zero."""
    pitch = 200 + 50 * int(next(iter(re.findall(r"\d+", text)), 4))
    return (9000 * np.cos(2 * np.pi * pitch * np.arange(RATE // 2) / (RATE + 20))).astype("<i2").tobytes()


def as_wav(pcm):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(pcm)
    return buffer.getvalue()


def event(kind, **fields):
    name = f"speech.audio.{kind}"
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields}, separators=',:')}\n\n"


async def speak(request, seen):
    pcm = tone(seen.fields["input"])
    if seen.fields.get("stream_format") != "sse":
        return Response(as_wav(pcm), media_type="audio/wav", headers={"X-VLLM-OMNI-OUTPUT-TOKENS": "5"})
    header = b"RIFF\xff\xff\xff\xff" + as_wav(b"")[8:40] + b"\xff" * 4
    events = [event("delta", audio=b64(part)) for part in (header, pcm[:4000], pcm[4000:])]
    text, done = "".join(events), event("done", usage={"output_tokens": 5, "input_token_details": {"text_tokens": 5}})
    chunks = [text[at : at + 999] for at in range(0, len(text), 999)]
    return StreamingResponse([*chunks, done], media_type="text/event-stream")


def decoded(data, raw=None, rate=None):
    with av.open(io.BytesIO(data), format=raw, options={"sample_rate": str(rate)} if raw else {}) as container:
        resampler = av.AudioResampler("flt")
        frames = [out for frame in container.decode(audio=0) for out in resampler.resample(frame)]
    return frames[0].sample_rate, np.concatenate([frame.to_ndarray()[0] for frame in frames])


def pitch_of(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def send(websocket, *messages):
    """Sends a dict as session.config, a type as its message, and any other string as input.text."""
    for message in messages:
        if isinstance(message, dict):
            websocket.send(json.dumps({"type": "session.config", **message}))
        elif message.startswith(("input.", "session.")):
            websocket.send(json.dumps({"type": message}))
        else:
            websocket.send(json.dumps({"type": "input.text", "text": message}))


def read_until(websocket, kind):
    """Returns the events and the audio, up to the first event of this type."""
    events, audio = [], []
    while not events or events[-1]["type"] != kind:
        frame = websocket.recv(60)
        audio.append(frame) if isinstance(frame, bytes) else events.append(json.loads(frame))
    return events, b"".join(audio)


def say(websocket, *messages):
    send(websocket, *messages, "input.done")
    return read_until(websocket, "session.done")
