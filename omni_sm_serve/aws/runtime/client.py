"""Defines the client that calls an endpoint or a container, in each of SageMaker's four modes."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlsplit

from msgspec import structs

from omni_sm_serve.aws import sdk
from omni_sm_serve.aws.runtime import bodies, transport
from omni_sm_serve.aws.runtime.bodies import Body, Messages
from omni_sm_serve.aws.runtime.container import Container
from omni_sm_serve.aws.runtime.receipts import Receipt
from omni_sm_serve.aws.runtime.reply_parser import OnText, ReplyParser, read_reply
from omni_sm_serve.aws.runtime.result import Result
from omni_sm_serve.aws.runtime.submissions import AsyncRequest, Submission, VideoJob, job_in
from omni_sm_serve.aws.runtime.transport import Reply, Request, Socket, Stream
from omni_sm_serve.errors import BadRequestError, InvocationError, quoted
from omni_sm_serve.progress import Progress
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.attributes import (
    ignored_in,
    is_truncated,
    one_tenant,
    parse_attributes,
    stated_in,
    usage_in,
)
from omni_sm_serve.protocol.routes import CHAT, SPEECH, VIDEO_CONTENT, VIDEO_JOBS, canonical

if TYPE_CHECKING:
    from omni_sm_serve.aws.runtime.endpoint import Endpoint

_STREAMING_ROUTES = (CHAT.path, SPEECH.path, "/v1/completions", "/v1/responses", "/v1/messages")
_SPEECH_SOCKET = "/v1/audio/speech/stream"
_SESSION_ROUTES = (_SPEECH_SOCKET, "/v1/realtime/video", "/v1/video/chat/stream")


class Client:
    """Calls `target`: a SageMaker endpoint's name, or a container's URL. Threads may share one client.

    Each mode has a method that takes Python values and returns a Result, and one beneath it that deals in bytes:

        realtime         invoke          send
        response stream  invoke_stream   open_stream
        asynchronous     invoke_async    send_async
        bidirectional    converse        connect

    `submit` returns at once, with a handle for the result.

    In a body, a `pathlib.Path` or `bytes` at any depth is attached as inline media. Images that would not fit a
    realtime call to an endpoint are shrunk, with a logged warning. `attributes` are custom attributes besides
    the route, such as "adapter=ink".

    `timeout` is the longest wait, in seconds, for a reply or for the next part of one. SageMaker applies its own
    limits too. Every failure raises InvocationError, and nothing is ever sent twice.
    `region` and `component` apply only to an endpoint, and `api_key` only to a container: SageMaker would strip it.
    `tenant` names the customer for whom every call is made.
    """

    def __init__(
        self,
        target: str,
        *,
        region: str | None = None,
        timeout: float = sdk.LONGEST_CALL_SECONDS,
        api_key: str | None = None,
        component: str | None = None,
        tenant: str | None = None,
    ) -> None:
        try:
            self._tenant = one_tenant(tenant)
        except BadRequestError as error:
            raise InvocationError(str(error)) from None
        if not 0 < timeout < 1e9:
            raise InvocationError(f"The time-out must be a positive number of seconds, not {timeout:g}.")
        if component is not None and "://" in target:
            raise InvocationError("Only an endpoint has components. For a container, use the attribute adapter=NAME.")
        if component is not None and not sdk.is_endpoint_name(component):
            raise InvocationError(f"{quoted(component)} is not a component's name, such as my-adapter.")
        self._timeout = timeout
        self._target: Container | Endpoint = (
            Container(target, timeout, api_key) if "://" in target else _endpoint(target, region, timeout, component)
        )

    def invoke(self, route: str | None, body: Body | None = None, *, attributes: str = "") -> Result:
        """Makes a realtime call, and returns its result."""
        reply = self.send(self._fitted(_request(route, body, attributes)))
        return _result(reply, [reply.body], body)

    def invoke_stream(
        self, route: str | None, body: Body | None = None, *, attributes: str = "", on_text: OnText | None = None
    ) -> Result:
        """Makes a streamed call, and assembles its result. `on_text` gets the text as it arrives.

        On routes that can stream, `"stream": true` is added unless the body has `stream` or `stream_format`.
        """
        if body and path_of(route) in _STREAMING_ROUTES and "stream_format" not in body:
            body = {"stream": True, **body}
        with self.open_stream(self._fitted(_request(route, body, attributes))) as stream:
            return _result(stream, stream, body, on_text)

    def invoke_async(
        self,
        route: str | None,
        body: Body | None = None,
        *,
        attributes: str = "",
        s3_input: str | None = None,
        on_progress: Progress | None = None,
    ) -> Result:
        """Makes an asynchronous call, and waits for its result. See `send_async`."""
        reply = self.send_async(_request(route, body, attributes), s3_input=s3_input, on_progress=on_progress)
        return _result(reply, [reply.body], body)

    def submit(
        self, route: str | None, body: Body | None = None, *, attributes: str = "", s3_input: str | None = None
    ) -> Submission:
        """Starts a request, and does not wait for it.

        /v1/videos makes a job, on a realtime endpoint or a container. Any other route needs an async endpoint.
        """
        request = _request(route, body, attributes)
        if path_of(route) == VIDEO_JOBS.path:
            reply = self.send(self._fitted(request))
            job = job_in(reply)["id"]
            named = parse_attributes(attributes).tenant or dict(parse_qsl(urlsplit(route or "").query)).get("tenant")
            location = _with_tenant(VIDEO_CONTENT.path.format(video_id=job), self._tenant or named)
            ignored = ignored_in(reply.custom_attributes)
            return self._submission(Receipt(kind="job", id=job, location=location, ignored=ignored))
        receipt = self._queue.enqueue(self._for_tenant(request), s3_input)
        return self._submission(structs.replace(receipt, is_pcm=_asked_format(body) == "pcm"))

    def resume(self, token: str) -> Submission:
        """Returns the submission that `token` identifies. It must have been made to the same target."""
        return self._submission(Receipt.from_token(token))

    def converse(self, route: str, messages: Body | Messages, *, on_text: OnText | None = None) -> Result:
        """Sends the messages on a bidirectional stream, and collects the answers until the engine has finished.

        In place of a list, /v1/audio/speech/stream takes `{"input": ..., "voice": ...}`, and /v1/realtime/video
        takes `{"prompt": ...}`.
        """
        path = path_of(route)
        messages = bodies.messages_for(path, messages)
        frames = [message if isinstance(message, bytes) else bodies.to_json(message) for message in messages]
        awaited = _awaited_events(path, messages)
        parser = ReplyParser(on_text)
        with self.connect(route) as socket:
            for frame in frames:
                socket.send(frame)
            while awaited and (answer := socket.receive()) is not None:
                if isinstance(answer, bytes):
                    parser.add_piece(answer)
                elif parser.add_event(answer) in awaited[0]:
                    del awaited[0]
        # AWS's client reports a lost connection as a normal end, so only the final event shows that all has arrived.
        if awaited and path in _SESSION_ROUTES:
            raise transport.closed_error(None, "it ended before session.done.")
        return parser.result()

    def send(self, request: Request) -> Reply:
        """Calls InvokeEndpoint with the body as given, and returns the reply unparsed."""
        return self._target.send(self._for_tenant(request))

    def open_stream(self, request: Request) -> AbstractContextManager[Stream]:
        """Calls InvokeEndpointWithResponseStream. Use it in `with`, and iterate over the Stream for chunks of bytes."""
        return self._target.open_stream(self._for_tenant(request))

    def send_async(
        self, request: Request, *, s3_input: str | None = None, on_progress: Progress | None = None
    ) -> Reply:
        """Calls InvokeEndpointAsync, and waits for the result in S3. `on_progress` is told what it is waiting for.

        The request travels inline, which holds 128,000 bytes, unless `s3_input` names a prefix to upload it under.
        A container has no queue, and gets the ordinary call that SageMaker would make.
        """
        if isinstance(self._target, Container):
            if on_progress:
                on_progress("Waiting for the container")
            return self.send(request)
        receipt = self._target.enqueue(self._for_tenant(request), s3_input)
        return AsyncRequest(receipt, self._timeout, self._target).reply(on_progress)

    def connect(self, route: str, *, paced: bool = False) -> AbstractContextManager[Socket]:
        """Calls InvokeEndpointWithBidirectionalStream. Use it in `with`. The route may have a query string.

        Frames are taken in as they come, so that a caller may send everything before it receives. With `paced`, a
        container has to wait for `receive` instead. AWS's client has no such control for an endpoint.
        """
        route = _with_tenant(route, self._tenant)
        if isinstance(self._target, Container):
            return self._target.connect(route, paced=paced)
        return self._target.connect(route)

    def _fitted(self, request: Request) -> Request:
        if isinstance(self._target, Container) or len(request.body) <= limits.SAGEMAKER_BYTES:
            return request
        from omni_sm_serve.aws.runtime.shrinking import fitted  # Pillow is slow to import

        return replace(request, body=fitted(request.body, limits.SAGEMAKER_BYTES))

    def _for_tenant(self, request: Request) -> Request:
        return request.with_attributes(f"tenant={self._tenant}") if self._tenant else request

    @property
    def _queue(self) -> "Endpoint":
        if isinstance(self._target, Container):
            raise InvocationError(
                f"A container keeps only the jobs of {VIDEO_JOBS.path}. Other routes need an async endpoint, or "
                "`omni-sm-serve local` in front of the container."
            )
        return self._target

    def _submission(self, receipt: Receipt) -> Submission:
        if receipt.kind == "job":
            return VideoJob(receipt, self._timeout, self)
        return AsyncRequest(receipt, self._timeout, self._queue)


def _result(reply: Reply | Stream, chunks: Iterable[bytes], body: Body | None, on_text: OnText | None = None) -> Result:
    result = read_reply(reply.content_type, chunks, _asked_format(body), on_text)
    ignored = ignored_in(said := reply.custom_attributes) or result.ignored
    return replace(
        result,
        ignored=ignored,
        truncated=result.truncated or is_truncated(said),
        request_id=stated_in(said, "id"),
        usage=usage_in(said),
        adapter_version=stated_in(said, "adapter_version"),
    )


def _with_tenant(route: str, tenant: str | None) -> str:
    return f"{route}{'&' if '?' in route else '?'}tenant={tenant}" if tenant else route


def _endpoint(name: str, region: str | None, timeout: float, component: str | None) -> "Endpoint":
    if not sdk.is_endpoint_name(name):
        raise InvocationError(f"{quoted(name)} is neither an endpoint's name nor a URL such as http://127.0.0.1:8080.")
    session = sdk.open_session(region)
    from omni_sm_serve.aws.runtime.endpoint import Endpoint

    return Endpoint(name, session, timeout, component)


def _request(route: str | None, body: Body | None, attributes: str) -> Request:
    return Request(route, bodies.to_json(body or {}).encode(), attributes=attributes)


def path_of(route: str | None) -> str:
    return canonical((route or "").partition("?")[0])


def _asked_format(body: Body | None) -> object:
    return body.get("response_format") if body else None


def _awaited_events(path: str, messages: Messages) -> list[tuple[str, ...]]:
    """Returns, in order, the events that must arrive before all messages are answered, each as the types it may have.

    The speech socket answers each input.done, and stays open. An input.cancel may cut those before it, so only its own
    answer is sure to come.
    """
    kinds = [message.get("type") for message in messages if isinstance(message, Mapping)]
    cancels = kinds.count("input.cancel") if path == _SPEECH_SOCKET else 0
    uncut = list(takewhile(lambda kind: kind != "input.cancel", reversed(kinds))) if cancels else kinds
    awaited = [("input.cancelled",)] * cancels + [_final_events(path)] * uncut.count("input.done")
    return awaited or [_final_events(path)]


def _final_events(path: str) -> tuple[str, ...]:
    """Returns the types of the events that end a response. /v1/realtime signals that only by the end of its audio."""
    audio = ("response.audio.done", "response.output_audio.done") if path == "/v1/realtime" else ()
    return ("session.done", "response.done", *audio)
