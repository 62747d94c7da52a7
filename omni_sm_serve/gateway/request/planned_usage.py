"""Reads from a request what it will use, as far as its reply is not measured for that."""

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.gateway.request import bounds
from omni_sm_serve.gateway.request.normalize import draws, size_in
from omni_sm_serve.protocol.routes import AUDIO, CHAT, COMPLETIONS, SPEECH, Route
from omni_sm_serve.protocol.values import Blob, Fields


def of_request(route: Route, fields: Fields, profile: EngineProfile) -> dict[str, float]:
    """Returns the characters to speak, and the steps if the request or the defaults state them."""
    text = fields.get("input")
    characters = len(text) if route is SPEECH and isinstance(text, str | Blob) else 0
    steps = _whole(fields, "num_inference_steps", 0) if draws(route, profile) or route is AUDIO else 0
    return {"characters": characters, "steps": steps}


def of_images(fields: Fields) -> dict[str, float]:
    count = _whole(fields, "n", 1)
    return {"images": count, "pixels": count * _pixels(fields)}


def of_video(fields: Fields) -> dict[str, float]:
    frames = round(min(bounds.frames_asked(fields), 2**31))
    return {"frames": frames, "pixels": frames * _pixels(fields)}


def asking_for_tokens(route: Route, fields: Fields) -> Fields | None:
    """Returns the fields with a request for a stream's tokens, if the engine would otherwise not report them."""
    options = fields.get("stream_options") or {}
    if route not in (CHAT, COMPLETIONS) or fields.get("stream") is not True or not isinstance(options, dict):
        return None
    return None if options.get("include_usage") else fields | {"stream_options": options | {"include_usage": True}}


def _whole(fields: Fields, name: str, usual: int) -> int:
    return round(min(bounds.number_in(fields, name, usual), 2**31))


def _pixels(fields: Fields) -> int:
    width, height = size_in(fields.get("size")) or (_whole(fields, "width", 0), _whole(fields, "height", 0))
    return width * height
