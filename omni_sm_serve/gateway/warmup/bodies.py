"""Builds the small requests of the automatic warm-up."""

import io
import math
import struct
import wave

from PIL import Image

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.gateway.request import defaults
from omni_sm_serve.protocol.media import to_data_url
from omni_sm_serve.protocol.routes import AUDIO, CHAT, EDITS, IMAGES, SPEECH, VIDEO, Route
from omni_sm_serve.protocol.values import Fields

# Not square, and no power of two: torch.compile takes sizes that happen to be equal for sizes that always are.
_WIDTH, _HEIGHT = 448, 320
_CPU_SIZE = "128x96"  # nothing is compiled there, and a video of the other size takes many seconds
_PROMPT = "a red kite over a green field"
_TEXT_TOKENS = 8
_AUDIO_TOKENS = 64
_STEPS = {"num_inference_steps": 2}
_RENDER = {**_STEPS, "seed": 1}


def samples_for(route: Route, profile: EngineProfile, voices: list[str], *, cpu: bool) -> list[Fields]:
    """Returns bodies to try in turn, as the engine does not say for certain what its model needs."""
    render = defaults.for_route(route, profile) | {"size": _CPU_SIZE if cpu else f"{_WIDTH}x{_HEIGHT}", **_RENDER}
    text = {"prompt": _PROMPT, **render}
    if route is IMAGES:
        return [text]
    if route is EDITS:
        return [{**text, "image": to_data_url(gradient(), "image/png")}]
    if route is VIDEO:
        plain = {**text, "num_frames": 9}
        with_image = {**plain, "input_reference": to_data_url(gradient(), "image/png")}
        return [with_image, plain] if profile.abilities.image_input in ("usual", "needed") else [plain, with_image]
    if route is SPEECH:
        return _speech(profile, voices)
    if route is AUDIO:
        return [defaults.for_route(route, profile) | {"input": _PROMPT, "audio_length": 1.0, **_RENDER}]
    if route is CHAT:
        return [_chat(profile) | render]
    return []


def _speech(profile: EngineProfile, voices: list[str]) -> list[Fields]:
    plain: Fields = {"input": "Warming up."}
    if profile.kind != "diffusion":
        plain["max_new_tokens"] = _AUDIO_TOKENS
    cloned = plain | {"ref_audio": to_data_url(hum(), "audio/wav"), "ref_text": "A steady hum."}
    described = plain | {"instructions": "A calm, low voice."}
    if profile.abilities.voice_source == "clip":
        return [cloned]
    if profile.abilities.voice_source == "description":
        return [described | {"task_type": profile.abilities.task_type}]
    return [*(plain | {"voice": voice} for voice in voices[:1]), plain, cloned, described]


def _chat(profile: EngineProfile) -> Fields:
    chat: Fields = {"messages": [{"role": "user", "content": _PROMPT}], "max_tokens": _TEXT_TOKENS}
    if profile.kind == "autoregressive" and profile.stages > 1:
        # `max_tokens` bounds the first stage alone. The last one decodes what it gets, and keeps its defaults.
        talker = {"max_tokens": _AUDIO_TOKENS, "repetition_penalty": 1.05}  # some talkers die without one
        chat["sampling_params_list"] = [{"max_tokens": _TEXT_TOKENS}, *[talker] * (profile.stages - 2)]
    return chat


def seeded(fields: Fields) -> Fields:
    """Returns the body with a seed, so that it gives the same result each time."""
    return {"seed": 1} | fields


def streamed(fields: Fields) -> Fields:
    """Returns a speech body that asks for a stream, whose small first chunks take other code in the engine."""
    return fields | {"stream": True, "stream_format": "audio", "response_format": "pcm"}


def shortened(fields: Fields) -> Fields:
    """Returns the body with few steps. Its sizes stay, as they are what the engine compiles for."""
    return fields | _STEPS


def gradient() -> bytes:
    Image.linear_gradient("L").resize((_WIDTH, _HEIGHT)).convert("RGB").save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def hum() -> bytes:
    """Returns three seconds of a voice-like tone, as a WAV."""
    rate, buffer = 24_000, io.BytesIO()
    angles = (2 * math.pi * 150 * index / rate for index in range(3 * rate))
    samples = [round(5000 * math.sin(angle) + 2500 * math.sin(3 * angle)) for angle in angles]
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(struct.pack(f"<{len(samples)}h", *samples))
    return buffer.getvalue()
