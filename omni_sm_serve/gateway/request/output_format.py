"""Works out in which file format a request wants its result, and whether whole or as events."""

import posixpath

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.gateway.request.call import Call, Events
from omni_sm_serve.protocol.routes import (
    AUDIO,
    CHAT,
    EDITS,
    IMAGE_FORMATS,
    IMAGES,
    ROUTES,
    SPEECH,
    VIDEO_JOBS,
    Route,
)
from omni_sm_serve.protocol.values import Fields

# The gateway's own value for `output=`, for a result that goes to the store and is answered with a link.
AS_LINK = "link"

# Any other ending is taken for a part of the name.
_MEDIA_SUFFIXES = frozenset(
    ["gif", "bmp", "tif", "tiff", "avif", "heic", "svg", "aac", "m4a", "webm", "mov", "mkv", "avi"]
).union(*(formats.by_suffix for formats in (route.formats for route in ROUTES) if formats))


def format_of_output(route: Route, location: str) -> str | None:
    """Returns the format that the suffix of `output=` implies, if any. Raises if the route cannot make it."""
    suffix = posixpath.splitext(location)[1][1:].lower()
    if suffix not in _MEDIA_SUFFIXES or route.formats is None:
        return None
    by_suffix = route.formats.by_suffix
    if suffix not in by_suffix:
        raise BadRequestError(f"{route.path} cannot make .{suffix}. It makes: {', '.join(by_suffix)}.", param="output")
    return by_suffix[suffix]


def takes_link_request(call: Call, fields: Fields, *, can_link: bool) -> bool:
    """Removes `response_format: "url"` where the result is stored, and returns whether it is to be given as a link."""
    if fields.get("response_format") != "url" or call.route.formats is None or call.route is VIDEO_JOBS:
        return False
    is_image, output = call.route in (IMAGES, EDITS), call.attributes.output
    if is_image and not (output or can_link):
        raise BadRequestError(
            "A URL needs OMNI_SM_STORE in S3. Leave response_format out to get the image as base64, or store it with "
            "the custom attribute output=s3://BUCKET/KEY.",
            param="response_format",
        )
    is_link = can_link and not output
    if is_link or output:
        del fields["response_format"]
    return is_link


def apply(call: Call, fields: Fields, profile: EngineProfile) -> Events | None:
    """Sets the result's format. Returns the events to make if the caller wants a stream that the engine lacks."""
    route, output = call.route, call.attributes.output
    if route in (IMAGES, EDITS):
        _check_image_format(fields)
    streams = str(fields.get("stream")).lower() in ("true", "1") or fields.get("stream_format") == "sse"
    if output:
        if streams:
            name, param = ("response_format url", "response_format") if output == AS_LINK else ("output=", "output")
            raise BadRequestError(f"{name} cannot store a stream. Leave out stream or {name}.", param=param)
        _follow_suffix(route, fields, output)
    if not streams or not _engine_cannot_stream(route, fields, profile):
        return None
    options = fields.pop("stream_options", None) if route is CHAT else None
    fields.pop("stream", None)
    if route in (SPEECH, AUDIO):
        fields.pop("stream_format", None)
        return Events(audio_format=str(fields.get("response_format") or "wav"))
    if route is IMAGES:
        fields.pop("response_format", None)
    return Events(with_usage=isinstance(options, dict) and bool(options.get("include_usage")))


def _engine_cannot_stream(route: Route, fields: Fields, profile: EngineProfile) -> bool:
    if route in (SPEECH, AUDIO):
        return profile.kind == "diffusion" and fields.get("stream_format") != "audio"
    return route is IMAGES or (route in (EDITS, CHAT) and profile.kind == "diffusion")


def _check_image_format(fields: Fields) -> None:
    if (asked := fields.get("output_format")) and str(asked).lower() not in IMAGE_FORMATS.by_suffix:
        raise BadRequestError(f"output_format takes png, jpeg or webp, not {quoted(asked, 20)}.", param="output_format")


def _follow_suffix(route: Route, fields: Fields, output: str) -> None:
    formats, wanted = route.formats, format_of_output(route, output)
    if wanted is None or formats is None or formats.field is None:
        return
    asked = fields[formats.field] = fields.get(formats.field) or wanted
    if formats.by_suffix.get(str(asked).lower()) != wanted:
        raise BadRequestError(
            f"output= names a {wanted} file, and {formats.field} asks for {quoted(asked, 20)}.", param="output"
        )
