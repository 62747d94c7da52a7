"""Translates a call to OpenAI's API into a call to /invocations, and a failure into OpenAI's error format."""

import contextlib
import json
import re
from dataclasses import replace
from urllib.parse import quote

from python_multipart.multipart import parse_options_header
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Scope

from omni_sm_serve.aws import Request
from omni_sm_serve.aws.runtime.transport import is_retryable
from omni_sm_serve.errors import (
    BadRequestError,
    InvocationError,
    InvocationTimeoutError,
    MethodNotAllowedError,
    OmniError,
    RequestError,
    UndeliveredError,
)
from omni_sm_serve.protocol.attributes import HEADER, parse_attributes
from omni_sm_serve.protocol.error_shape import error_body
from omni_sm_serve.protocol.fields import asks_for_stream, expects_streamed_pcm
from omni_sm_serve.protocol.multipart import read_multipart
from omni_sm_serve.protocol.routes import SPEECH

_JSON = "application/json"
_VIDEO_CONTENT = re.compile(r"/v1/videos/[^/]+/content(\?.*)?")


def invocation_of(call: HttpRequest, body: bytes, can_stream: bool) -> Request:
    if call.method not in ("GET", "POST", "DELETE"):
        raise MethodNotAllowedError(f"The proxy takes GET, POST and DELETE, not {call.method}.")
    attributes = ",".join([f"method={call.method}", *call.headers.getlist(HEADER.decode())])
    content_type = call.headers.get("content-type", _JSON) if body else _JSON
    try:
        return _with_openai_defaults(Request(route_of(call.scope), body or b"{}", content_type, attributes), can_stream)
    except InvocationError as error:
        raise BadRequestError(str(error)) from None


def route_of(scope: Scope) -> str:
    """Returns the path and query, percent-encoded so that no part of a URL can pass for another custom attribute."""
    query = quote(scope["query_string"], safe="=&%+")
    return quote(scope["path"]) + (query and f"?{query}")


def _with_openai_defaults(request: Request, can_stream: bool) -> Request:
    """Asks for speech as OpenAI gives it: MP3 where no format is named, and raw samples as they are made.

    A stream keeps the engine's WAV, which begins sooner.
    """
    if (request.route or "").partition("?")[0] != SPEECH.path or parse_attributes(request.attributes).output:
        return request
    with contextlib.suppress(ValueError, TypeError, RecursionError):  # the container says what is wrong
        fields = json.loads(request.body)
        if not isinstance(fields, dict) or asks_for_stream(fields):
            return request
        if fields.get("response_format") is None:
            return replace(request, body=json.dumps(fields | {"response_format": "mp3"}).encode())
        if can_stream and expects_streamed_pcm(fields):
            return request.with_attributes("stream=true")  # the container knows whether its hooks allow a stream
    return request


def needs_stream(request: Request) -> bool:
    """Returns whether the request asks for a stream, or for a job's video.

    A video may be over SageMaker's limit for a whole reply.
    """
    if _VIDEO_CONTENT.fullmatch((request.route or "").partition("?")[0]) or parse_attributes(request.attributes).stream:
        return True
    _, options = parse_options_header(request.content_type)
    try:
        boundary = options.get(b"boundary")
        fields = dict(read_multipart(request.body, boundary, None) if boundary else json.loads(request.body))
    except (ValueError, TypeError, RecursionError, RequestError):
        return False  # the container says what is wrong
    return asks_for_stream(fields)


def error_of(error: OmniError) -> tuple[int, bytes]:
    """Returns the HTTP status, and the body in OpenAI's format, that report an error."""
    if isinstance(error, InvocationError) and error.status:
        return error.status, _if_openai_error(error.body) or error_body(error.status, str(error))
    if isinstance(error, UndeliveredError) and error.aws_status:
        status = error.aws_status
    elif isinstance(error, RequestError):
        status = error.status
    else:
        status = 504 if isinstance(error, InvocationTimeoutError) else 502
    return status, error_body(status, str(error))


def error_response(error: OmniError) -> Response:
    status, body = error_of(error)
    # OpenAI's clients resend after any 5xx, which would start a generation that timed out a second time.
    is_safe = isinstance(error, InvocationError) and (is_retryable(error) or isinstance(error, UndeliveredError))
    return Response(body, status, {} if is_safe else {"x-should-retry": "false"}, _JSON)


def _if_openai_error(body: bytes) -> bytes | None:
    try:
        return body if "message" in json.loads(body)["error"] else None
    except (ValueError, TypeError, KeyError):
        return None
