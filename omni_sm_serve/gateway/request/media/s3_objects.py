"""Reads input media from S3 and writes results there, so that SageMaker's payload limit does not apply to them."""

import asyncio
import contextlib
import functools
import io
import posixpath
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Event, Lock
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from omni_sm_serve import s3
from omni_sm_serve.concurrency import offload, on_s3
from omni_sm_serve.errors import (
    BadGatewayError,
    BadRequestError,
    BucketRefusalError,
    CallerLeftError,
    ConflictError,
    DeadlineError,
    ForbiddenError,
    NotFoundError,
    TooLargeError,
    quoted,
)
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request.guards import Slot
from omni_sm_serve.protocol import jsoncodec, limits, media
from omni_sm_serve.protocol.routes import ROUTES, VIDEO, VIDEO_CONTENT, VIDEO_JOBS, Route
from omni_sm_serve.protocol.values import Blob, Fields
from omni_sm_serve.settings import Settings

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")

_MAX_REFERENCES = 64
_ORDER = "output-order"
_LONGEST_URI = 1100
_PIECE_BYTES = 64 * limits.KIB
_ERRORS = {400: BadRequestError, 403: ForbiddenError, 404: NotFoundError}
# These time-outs bound how long a thread stays busy after its request has given up.
_SOCKET_SECONDS = {"connect_timeout": 5, "read_timeout": 15}
# Each thread holds here the event that is set when the request of its current transfer ends.
_request_is_over: ContextVar[Event] = ContextVar("request_is_over")


@dataclass(frozen=True)
class _Object:
    bucket: str
    key: str
    # The field or attribute that names it.
    param: str

    @property
    def uri(self) -> str:
        return f"{s3.SCHEME}{self.bucket}/{self.key}"


class S3Media:
    """Transfers media to and from the locations that OMNI_SM_S3_PREFIXES allows."""

    def __init__(self, settings: Settings) -> None:
        self._prefixes = settings.s3_prefixes
        self._store = settings.store
        self._closed = settings.closed_places
        self._limit = settings.max_body_bytes
        self._seconds = limits.s3_seconds(self._limit)
        self._lock = Lock()
        self._s3: S3Client | None = None
        s3.check_installed(settings.uses_s3)

    async def fetch(self, slots: list[Slot], reservation: ByteReservation) -> None:
        """Replaces each reference by a data URL. The objects and the body share the size limit."""
        if len(slots) > _MAX_REFERENCES:
            raise TooLargeError(f"A request may name at most {_MAX_REFERENCES} objects in S3.")
        sources = [self._locate(slot.value, slot.name) for slot in slots]
        for slot, source in zip(slots, sources, strict=True):
            data, stored_type = await self._transfer("read", source, self._get, reservation)
            slot.replace(await offload(len(data), _as_data_url, source, data, stored_type))

    def check_output(self, location: str, route: Route, method: str) -> None:
        """Validates `output=`, so that a bad location is refused before the GPU is used."""
        if route.formats is None or method != route.methods[0]:
            calls = ", ".join(f"{other.methods[0]} {other.path}" for other in ROUTES if other.formats)
            raise BadRequestError(f"output= works on routes that make media: {calls}", param="output")
        if route is VIDEO_JOBS and not self._store:
            raise BadRequestError(
                f"output= on a job needs OMNI_SM_STORE. Without it, use {VIDEO.path} or {VIDEO_CONTENT.path}.",
                param="output",
            )
        self._locate(location, "output")

    async def put_result(self, location: str, content_type: str, body: bytes, output_order: int | None) -> list[Fields]:
        """Stores a reply's media, and returns the location, type and size of each object.

        With `output_order`, it does not replace the result of a request that was sent later.
        """
        files = await offload(len(body), files_in, content_type, body)
        targets = _targets(self._locate(location, "output"), len(files), files[0][0])
        outputs = []
        for target, (kind, data) in zip(targets, files, strict=True):
            await self._transfer("write", target, self._put, kind, data, output_order)
            outputs.append({"location": target.uri, "content_type": kind, "size": len(data)})
        return outputs

    def _locate(self, uri: str | Blob, name: str) -> _Object:
        found = _object_at(uri, name)
        # S3 takes dot segments literally, but proxies and other stores resolve them.
        has_dots = not {".", ".."}.isdisjoint(found.key.split("/"))
        if has_dots or not found.uri.startswith(self._prefixes):
            allowed = ", ".join(self._prefixes) or "it is not set"
            raise ForbiddenError(f"{quoted(name)} is outside OMNI_SM_S3_PREFIXES ({allowed}).", param=name)
        for setting, place in self._closed.items():
            if _normalized(found.uri).startswith(_normalized(place)):
                raise ForbiddenError(f"{quoted(name)} is inside {setting}, which is closed to callers.", param=name)
        return found

    async def _transfer(self, verb: Literal["read", "write"], item: _Object, move: Callable[..., T], *more: Any) -> T:
        over = Event()

        def explained() -> T:
            _request_is_over.set(over)
            with s3.explained(verb, item.bucket, item.key):
                return move(item, *more)

        try:
            async with asyncio.timeout(self._seconds):
                return await on_s3(explained)
        except s3.TransferError as error:
            error.log_withheld()
            otherwise = BucketRefusalError if isinstance(error, s3.RefusedError) else BadGatewayError
            raise _ERRORS.get(error.status, otherwise)(str(error), param=item.param) from None
        except TimeoutError:
            raise DeadlineError(
                f"Could not {verb} {quoted(item.uri, 300)} within {self._seconds:g} s. In a VPC, S3 needs an endpoint "
                "or a NAT gateway; with network isolation it cannot be reached.",
                param=item.param,
            ) from None
        finally:
            over.set()

    def _get(self, source: _Object, reservation: ByteReservation) -> tuple[bytes, str]:
        reply = self._client().get_object(Bucket=source.bucket, Key=source.key)
        data = io.BytesIO()
        with contextlib.closing(reply["Body"]) as stream:
            if reservation.size + reply["ContentLength"] > self._limit:
                raise TooLargeError(
                    f"{quoted(source.key)} has {reply['ContentLength']:,} bytes, which takes the request over the "
                    "limit of OMNI_SM_MAX_BODY_MB.",
                    param=source.param,
                )
            for piece in stream.iter_chunks(_PIECE_BYTES):
                reservation.add(len(piece))
                data.write(piece)
        return data.getvalue(), reply.get("ContentType", "")

    def _put(self, target: _Object, content_type: str, data: bytes, output_order: int | None) -> None:
        client = self._client()
        put = functools.partial(
            client.put_object, Bucket=target.bucket, Key=target.key, Body=data, ContentType=content_type
        )
        if output_order is None:
            put()
            return
        while True:
            try:
                put(Metadata={_ORDER: str(output_order)}, **self._unless_newer(target, output_order))
                return
            except client.exceptions.ClientError as error:
                if error.response["Error"].get("Code") not in s3.CHANGED:
                    raise

    def _unless_newer(self, target: _Object, output_order: int) -> dict[str, Any]:
        """Returns the condition under which the object may be written. Raises if a later request has written it."""
        client = self._client()
        try:
            found = client.head_object(Bucket=target.bucket, Key=target.key)
        except client.exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status not in (403, 404):
                raise
            return {"IfNoneMatch": "*"} if status == 404 else {}  # a role that may only write cannot tell
        if (theirs := found["Metadata"].get(_ORDER, "")).isdecimal() and int(theirs) > output_order:
            raise ConflictError(f"{quoted(target.uri, 300)} holds the result of a later request.", param="output")
        return {"IfMatch": found["ETag"]}

    def _client(self) -> "S3Client":
        with self._lock:
            if self._s3 is None:
                self._s3 = s3.client(None, max_pool_connections=limits.S3_TRANSFERS, **_SOCKET_SECONDS)
                self._s3.meta.events.register("before-send.s3", _stop_if_over)
            return self._s3


def _normalized(uri: str) -> str:
    """Returns the URI with its slashes collapsed, as stores other than S3 may take two for one."""
    return posixpath.normpath(uri) + "/"


def _stop_if_over(**_: object) -> None:
    """Stops boto3 from retrying once the request has ended.

    A retry would hold its thread, and could overwrite what the caller's own retry has stored.
    """
    if _request_is_over.get().is_set():
        raise CallerLeftError


def _object_at(uri: str | Blob, name: str) -> _Object:
    if isinstance(uri, str) and len(uri) <= _LONGEST_URI:
        with contextlib.suppress(s3.LocationError):
            return _Object(*s3.split(uri.strip()), name)
    raise BadRequestError(f"{quoted(name)} must be an S3 location, s3://BUCKET/KEY.", param=name)


def _as_data_url(source: _Object, data: bytes, stored_type: str) -> str | Blob:
    if not data:
        raise BadRequestError(f"The object {quoted(source.key)} is empty.", param=source.param)
    content_type = media.sniff_type(data) or _media_type(stored_type)
    return media.to_data_url(data, media.type_in_field(source.param, content_type))


def _media_type(stored_type: str) -> str:
    kind = stored_type.partition(";")[0].strip()
    if kind.startswith(("image/", "audio/", "video/")) and kind.isascii():
        return kind
    return media.UNKNOWN_TYPE


def _targets(location: _Object, count: int, content_type: str) -> list[_Object]:
    stem, suffix = posixpath.splitext(location.key)
    if not posixpath.basename(location.key):
        stem = location.key + uuid.uuid4().hex
        suffix = media.suffix_for(content_type.partition(";")[0])
    if count == 1:
        return [_Object(location.bucket, stem + suffix, location.param)]
    return [_Object(location.bucket, f"{stem}-{index}{suffix}", location.param) for index in range(count)]


def files_in(content_type: str, body: bytes) -> list[tuple[str, bytes]]:
    """Returns the type and the bytes of each file in a reply."""
    if not content_type.startswith("application/json"):
        return [(content_type, body)]
    try:
        images = [media.to_upload("b64_json", item["b64_json"]) for item in jsoncodec.decode(body)["data"]]
    except (BadRequestError, LookupError, TypeError, AttributeError):
        images = []
    if not images:
        raise BadGatewayError("The engine's reply holds no media to store.", param="output")
    return [(image.content_type or media.UNKNOWN_TYPE, image.read()) for image in images]
