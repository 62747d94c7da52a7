"""Corrects a complete reply of the engine before the caller gets it.

It states an image's real size, turns an empty result into an error, compresses a PNG that is too large for SageMaker,
and builds a stream of events where the caller asked for one.
"""

import contextlib
import io
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from PIL import Image

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadGatewayError, BadRequestError
from omni_sm_serve.gateway.request.call import EngineRequest, Events
from omni_sm_serve.protocol import jsoncodec, limits, media
from omni_sm_serve.protocol.results import results_in
from omni_sm_serve.protocol.routes import CHAT, EDITS, IMAGES, Route
from omni_sm_serve.protocol.values import Blob, Chunk, Fields

_EVENT_STREAM = "text/event-stream"
_NO_IMAGE = "Image generation completed but no images were produced."


def min_bytes_to_process(request: EngineRequest, profile: EngineProfile) -> int | None:
    """Returns the size from which a complete reply needs `process_reply`, or None if it never does."""
    route = request.call.route
    if request.call.method != "POST":
        return None
    if request.events or (route is CHAT and profile.kind == "diffusion"):
        return 0
    if request.size_is_certain:
        return limits.SAGEMAKER_BYTES
    return 0 if route in (IMAGES, EDITS) else None


def process_reply(request: EngineRequest, content_type: str, body: bytes, profile: EngineProfile) -> tuple[str, bytes]:
    """Returns the content type and the body that the caller gets."""
    route, events = request.call.route, request.events
    too_large = len(body) > limits.SAGEMAKER_BYTES
    if events and events.audio_format:
        return _EVENT_STREAM, _encode_events(_speech_events(body, events.audio_format, request.sample_rate))
    if content_type == "image/png" and too_large:
        return content_type, _deflated(body)
    reply = _object_in(content_type, body)
    if route is CHAT and reply.get("choices"):
        _check_chat(reply, profile)
        return (_EVENT_STREAM, _encode_events(_chat_events(reply, events))) if events else (content_type, body)
    if route not in (IMAGES, EDITS) or not isinstance(reply.get("data"), list):
        return content_type, body
    changed = _fix_images(reply, profile, deflate=too_large)
    if events:
        return _EVENT_STREAM, _encode_events(_image_events(reply, route))
    return content_type, b"".join(jsoncodec.encode(reply)) if changed else body


def changed_size(request: EngineRequest, content_type: str, body: bytes) -> dict[str, str]:
    """Returns the reply's attribute `size` if its first image has another size than was asked for."""
    results = (slot.read() for slot in results_in(_object_in(content_type, body)) if not slot.is_text)
    with contextlib.suppress(BadRequestError, OSError, Image.DecompressionBombError):  # it is still the caller's
        kind, data = next(results, (content_type, body))
        made = Image.open(io.BytesIO(data)).size if kind.startswith("image/") else ()
        if any(asked and asked != side for asked, side in zip(request.sides_asked, made, strict=False)):
            return {"size": "{}x{}".format(*made)}
    return {}


def _object_in(content_type: str, body: bytes) -> Fields:
    """Returns the reply's JSON object, or {} if it is anything else, so that it is passed on unchanged."""
    try:
        reply = jsoncodec.decode(body) if content_type.startswith("application/json") else None
    except BadRequestError:
        return {}
    return reply if isinstance(reply, dict) else {}


def _no_image(profile: EngineProfile) -> Exception:
    if profile.main_route in (IMAGES.path, EDITS.path):
        return BadGatewayError("The engine finished without an image. Its log may say why.")
    return BadRequestError(f"This model made no image. Use {profile.main_route or 'its own route'}.", param="route")


def _check_chat(reply: Fields, profile: EngineProfile) -> None:
    if reply["choices"][0].get("message", {}).get("content") == _NO_IMAGE:
        raise _no_image(profile)


def _fix_images(reply: Fields, profile: EngineProfile, *, deflate: bool) -> bool:
    """Sets the reply's real size, compresses its PNGs if `deflate` is set, and returns whether it changed."""
    if not reply["data"]:
        raise _no_image(profile)
    images = [item for item in reply["data"] if isinstance(item, dict) and item.get("b64_json")]
    reported = reply.get("size")
    if images and (size := _size_of(images[0]["b64_json"])):
        reply["size"] = size
    for item in images if deflate else ():
        data = _decoded(item["b64_json"])
        if media.sniff_type(data) == "image/png":
            item["b64_json"] = media.to_data_url(_deflated(data), None)
    return deflate or reply.get("size") != reported


def _size_of(encoded: str | Blob) -> str | None:
    kind, size = _header(media.head_of(encoded)[:32])
    if kind in ("image/jpeg", "image/webp"):
        return "{}x{}".format(*Image.open(io.BytesIO(_decoded(encoded))).size)
    return size if kind == "image/png" else None


@lru_cache(maxsize=256)
def _header(start: str) -> tuple[str | None, str]:
    """Returns an image's type from the start of its base64, and a size that is valid only for a PNG."""
    data = _decoded(start)
    return media.sniff_type(data), f"{int.from_bytes(data[16:20])}x{int.from_bytes(data[20:24])}"


def _decoded(encoded: str | Blob) -> bytes:
    return media.to_upload("b64_json", encoded).read()


def _deflated(png: bytes) -> bytes:
    Image.open(io.BytesIO(png)).save(buffer := io.BytesIO(), "PNG", compress_level=4)
    return min(buffer.getvalue(), png, key=len)


def _image_events(reply: Fields, route: Route) -> Iterator[Fields]:
    shared = {
        "type": "image_edit.completed" if route is EDITS else "image_generation.completed",
        "created_at": reply.get("created") or int(time.time()),
        "size": reply.get("size"),
        "output_format": reply.get("output_format") or "png",
        "quality": "auto",
        "background": "auto",
    }
    return (shared | {"b64_json": item.get("b64_json")} for item in reply["data"])


def _chat_events(reply: Fields, events: Events) -> Iterator[Fields | None]:
    shared = {name: reply.get(name) for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for index, choice in enumerate(reply["choices"]):
        delta = {name: value for name, value in choice.get("message", {}).items() if value}
        yield shared | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        yield shared | {"choices": [{"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}]}
    if events.with_usage:
        yield shared | {"choices": [], "usage": reply.get("usage")}
    yield None


def _speech_events(sound: bytes, audio_format: str, rate: int | None) -> Iterator[Fields]:
    audio = media.to_data_url(sound, None)
    yield {"type": "speech.audio.delta", "audio": audio, "response_format": audio_format, "sample_rate": rate}
    yield {"type": "speech.audio.done"}


def _encode_events(events: Iterator[Any]) -> bytes:
    """Returns the events as a server-sent stream. None stands for chat's final `[DONE]`."""
    chunks: list[Chunk] = []
    for event in events:
        if event and "type" in event:
            chunks.append(f"event: {event['type']}\n".encode())
        chunks += [b"data: ", *(jsoncodec.encode(event) if event else [b"[DONE]"]), b"\n\n"]
    return b"".join(chunks)
