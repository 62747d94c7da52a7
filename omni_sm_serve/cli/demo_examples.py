"""Holds the request that `demo` makes for each kind of model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_sm_serve.gateway.warmup.bodies import gradient, hum
from omni_sm_serve.protocol.routes import AUDIO, CHAT, EDITS, IMAGES, SPEECH, VIDEO

_SMALL_IMAGE = {"width": 256, "height": 256, "num_inference_steps": 4}
# A tiny model gets these as its defaults, so that the playground's renders are quick too.
SMALL = {
    "image": _SMALL_IMAGE,
    "edit": _SMALL_IMAGE,
    "video": {"width": 128, "height": 128, "num_frames": 17, "num_inference_steps": 2},
    "audio": {"num_inference_steps": 4},
}
_TEXT = {"input": "Hello from SageMaker."}


@dataclass(frozen=True)
class Example:
    """Holds a route and some bodies, as models of one kind differ in the inputs that they need."""

    route: str
    bodies: list[dict[str, Any]]


def example_for(kind: str, voices: list[str], out: Path) -> Example:
    """Returns the requests to try. It writes the photo or the recording that they attach into `out`."""
    match kind:
        case "speech":
            clip = {"ref_audio": _written(out / "example-voice.wav", hum()), "ref_text": "A steady hum."}
            described = {"instructions": "A calm, low voice.", "task_type": "VoiceDesign"}
            choices: list[dict[str, Any]] = [*({"voice": voice} for voice in voices[:1]), {}, clip, described]
            return Example(SPEECH.path, [_TEXT | choice for choice in choices])
        case "chat":
            messages = [{"role": "user", "content": "Name three kinds of boat."}]
            return Example(CHAT.path, [{"messages": messages, "max_tokens": 32}])
        case "audio":
            return Example(AUDIO.path, [{"input": "rain on a roof", "audio_length": 2}])
        case "edit":
            photo = _written(out / "example-photo.png", gradient())
            return Example(EDITS.path, [{"prompt": "add a lighthouse", "image": photo, "seed": 42}])
        case "video":
            body = {"prompt": "waves on a beach", "num_frames": 17, "seed": 42}
            return Example(
                VIDEO.path, [body, body | {"input_reference": _written(out / "example-photo.png", gradient())}]
            )
    return Example(IMAGES.path, [{"prompt": "a lighthouse at dusk", "seed": 42}])


def _written(file: Path, data: bytes) -> Path:
    file.write_bytes(data)
    return file
