"""In which format, and as a file or as events, a request wants its result."""

import posixpath
from dataclasses import dataclass

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.gateway.request.call import Call, Events
from omni_sm_serve.protocol.routes import AUDIO, CHAT, EDITS, IMAGES, SPEECH, VIDEO, VIDEO_CONTENT, VIDEO_JOBS, Route
from omni_sm_serve.protocol.values import Fields


@dataclass(frozen=True)
class _Formats:
    field: str | None
    by_suffix: dict[str, str]


_IMAGE = _Formats("output_format", {"png": "png", "jpeg": "jpeg", "jpg": "jpeg", "webp": "webp"})
_SOUND = _Formats("response_format", {name: name for name in ("wav", "mp3", "flac", "opus", "pcm")} | {"ogg": "opus"})
_VIDEO = _Formats(None, {"mp4": "mp4"})
_FORMATS = {
    IMAGES: _IMAGE,
    EDITS: _IMAGE,
    SPEECH: _SOUND,
    AUDIO: _SOUND,
    VIDEO: _VIDEO,
    VIDEO_JOBS: _VIDEO,
    VIDEO_CONTENT: _VIDEO,
}
# Any other ending is taken for a part of the name.
_MEDIA_SUFFIXES = frozenset(
    ["gif", "bmp", "tif", "tiff", "avif", "heic", "svg", "aac", "m4a", "webm", "mov", "mkv", "avi"]
).union(*(formats.by_suffix for formats in _FORMATS.values()))


def format_of_output(route: Route, location: str) -> str | None:
    suffix = posixpath.splitext(location)[1][1:].lower()
    if suffix not in _MEDIA_SUFFIXES:
        return None
    by_suffix = _FORMATS[route].by_suffix
    if suffix not in by_suffix:
        raise BadRequestError(f"{route.path} cannot make .{suffix}. It makes: {', '.join(by_suffix)}.", param="output")
    return by_suffix[suffix]


def settle(call: Call, fields: Fields, profile: EngineProfile) -> Events | None:
    """Returns the events that the gateway has to make, where the engine would answer in one piece."""
    route, output = call.route, call.attributes.output
    if route in (IMAGES, EDITS):
        _settle_image(fields, output)
    streams = str(fields.get("stream")).lower() in ("true", "1") or fields.get("stream_format") == "sse"
    if output:
        if streams:
            raise BadRequestError("output= stores a whole result. Leave out stream.", param="output")
        _follow_suffix(route, fields, output)
    if not streams or not _answers_whole(route, fields, profile):
        return None
    options = fields.pop("stream_options", None) if route is CHAT else None
    fields.pop("stream", None)
    if route in (SPEECH, AUDIO):
        fields.pop("stream_format", None)
        return Events(audio_format=str(fields.get("response_format") or "wav"))
    if route is IMAGES:
        fields.pop("response_format", None)
    return Events(with_usage=isinstance(options, dict) and bool(options.get("include_usage")))


def _answers_whole(route: Route, fields: Fields, profile: EngineProfile) -> bool:
    if route in (SPEECH, AUDIO):
        return profile.kind == "diffusion" and fields.get("stream_format") != "audio"
    return route is IMAGES or (route in (EDITS, CHAT) and profile.kind == "diffusion")


def _settle_image(fields: Fields, output: str | None) -> None:
    if fields.get("response_format") == "url":
        if not output:
            raise BadRequestError(
                "There is no URL to serve an image from. Leave response_format out to get it as base64, or store it "
                "in S3 with the custom attribute output=s3://BUCKET/KEY.",
                param="response_format",
            )
        del fields["response_format"]
    if (asked := fields.get("output_format")) and str(asked).lower() not in _IMAGE.by_suffix:
        raise BadRequestError(f"output_format takes png, jpeg or webp, not {quoted(asked, 20)}.", param="output_format")


def _follow_suffix(route: Route, fields: Fields, output: str) -> None:
    formats, wanted = _FORMATS[route], format_of_output(route, output)
    if wanted is None or formats.field is None:
        return
    asked = fields[formats.field] = fields.get(formats.field) or wanted
    if formats.by_suffix.get(str(asked).lower()) != wanted:
        raise BadRequestError(
            f"output= names a {wanted} file, and {formats.field} asks for {quoted(asked, 20)}.", param="output"
        )
