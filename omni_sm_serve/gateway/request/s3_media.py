"""Media by S3 reference, in and out, so that SageMaker's payload limit stops mattering."""

import asyncio
import contextlib
import posixpath
import uuid
from collections.abc import Iterator
from threading import Lock
from typing import TYPE_CHECKING

from omni_sm_serve import s3
from omni_sm_serve.errors import (
    BadGatewayError,
    BadRequestError,
    ForbiddenError,
    NotFoundError,
    TooLargeError,
    quoted,
)
from omni_sm_serve.gateway.request.guards import Slot
from omni_sm_serve.protocol import jsoncodec, media
from omni_sm_serve.protocol.routes import AUDIO, EDITS, IMAGES, SPEECH, VIDEO, VIDEO_CONTENT, Route
from omni_sm_serve.protocol.values import SLICE, Blob
from omni_sm_serve.settings import Settings

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_RESULT_ROUTES = (IMAGES, EDITS, VIDEO, VIDEO_CONTENT, SPEECH, AUDIO)
_MAX_REFERENCES = 64
_TO_READ = "s3:GetObject. Without s3:ListBucket, S3 says the same of a key that does not exist"


class Store:
    def __init__(self, settings: Settings) -> None:
        self._prefixes = settings.s3_prefixes
        self._limit = settings.max_body_bytes
        self._lock = Lock()
        self._s3: S3Client | None = None
        s3.check_installed(settings)

    async def fetch(self, slots: list[Slot], used: int) -> int:
        """Replaces each reference by a data URL. The objects and `used` bytes of body share the size limit."""
        if len(slots) > _MAX_REFERENCES:
            raise TooLargeError(f"A request may name at most {_MAX_REFERENCES} objects in S3.")
        places = [self._locate(slot.value, slot.name) for slot in slots]
        fetched = 0
        for slot, (bucket, key) in zip(slots, places, strict=True):
            url, size = await asyncio.to_thread(self._get, bucket, key, slot.name, self._limit - used - fetched)
            slot.replace(url)
            fetched += size
        return fetched

    def check_output(self, location: str, route: Route) -> None:
        """Before the GPU is used."""
        if route not in _RESULT_ROUTES:
            paths = ", ".join(route.path for route in _RESULT_ROUTES)
            raise BadRequestError(f"output= works on routes that return media: {paths}", param="output")
        self._locate(location, "output")

    async def put_result(self, location: str, content_type: str, body: bytes) -> bytes:
        """Stores a reply's media, and returns the JSON that says where."""
        return await asyncio.to_thread(self._put_result, location, content_type, body)

    def _locate(self, uri: str | Blob, name: str) -> tuple[str, str]:
        if not isinstance(uri, str) or not uri.strip().startswith("s3://") or len(uri) > 1100:
            raise BadRequestError(f"{quoted(name)} must be an S3 location, s3://BUCKET/KEY.", param=name)
        bucket, _, key = uri.strip().removeprefix("s3://").partition("/")
        # S3 takes dot segments literally, but proxies and other stores resolve them.
        if not f"s3://{bucket}/{key}".startswith(self._prefixes) or {".", ".."} & set(key.split("/")):
            allowed = ", ".join(self._prefixes) or "it is not set"
            raise ForbiddenError(f"{quoted(name)} is outside OMNI_SM_S3_PREFIXES ({allowed}).", param=name)
        return bucket, key

    def _get(self, bucket: str, key: str, name: str, room: int) -> tuple[str | Blob, int]:
        with self._errors("read", bucket, key, name):
            reply = self._client().get_object(Bucket=bucket, Key=key)
            with contextlib.closing(reply["Body"]) as stream:
                if reply["ContentLength"] > room:
                    raise TooLargeError(
                        f"{quoted(key)} has {reply['ContentLength']:,} bytes, which takes the request over the limit "
                        "of OMNI_SM_MAX_BODY_MB.",
                        param=name,
                    )
                data = b"".join(stream.iter_chunks(SLICE))
        if not data:
            raise BadRequestError(f"The object {quoted(key)} is empty.", param=name)
        stored_type = reply.get("ContentType", "").partition(";")[0].strip()
        is_media = stored_type.startswith(("image/", "audio/", "video/")) and stored_type.isascii()
        content_type = media.sniff_type(data) or (stored_type if is_media else media.UNKNOWN_TYPE)
        return media.to_data_url(data, media.type_in_field(name, content_type)), len(data)

    def _put_result(self, location: str, content_type: str, body: bytes) -> bytes:
        bucket, key = self._locate(location, "output")
        files = _images_in(body) if content_type.startswith("application/json") else [(content_type, body)]
        stem, suffix = posixpath.splitext(key)
        if not key or key.endswith("/"):
            stem, suffix = key + uuid.uuid4().hex, media.suffix_for(files[0][0].partition(";")[0])
        outputs = []
        for index, (kind, data) in enumerate(files):
            key = f"{stem}-{index}{suffix}" if len(files) > 1 else stem + suffix
            with self._errors("write", bucket, key, "output"):
                self._client().put_object(Bucket=bucket, Key=key, Body=data, ContentType=kind)
            outputs.append({"location": f"s3://{bucket}/{key}", "content_type": kind, "size": len(data)})
        return b"".join(jsoncodec.encode({"outputs": outputs}))

    def _client(self) -> "S3Client":
        import boto3
        from botocore.config import Config

        with self._lock:
            if self._s3 is None:
                config = Config(
                    connect_timeout=5, read_timeout=30, retries={"mode": "standard"}, max_pool_connections=32
                )
                self._s3 = boto3.session.Session().client("s3", config=config)
            return self._s3

    @contextlib.contextmanager
    def _errors(self, verb: str, bucket: str, key: str, name: str) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

        failed = f"Could not {verb} {quoted(f's3://{bucket}/{key}', 300)}"
        try:
            yield
        except ClientError as error:
            code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status == 403:
                action = _TO_READ if verb == "read" else "s3:PutObject"
                raise ForbiddenError(f"{failed} ({code}). The execution role needs {action}.", param=name) from None
            raise (NotFoundError if status == 404 else BadGatewayError)(f"{failed} ({code}).", param=name) from None
        except ParamValidationError:
            raise BadRequestError(f"{failed}: that names no object.", param=name) from None
        except (BotoCoreError, ValueError) as error:  # ValueError: a malformed endpoint URL
            raise BadGatewayError(f"{failed}: {error}", param=name) from None


def _images_in(body: bytes) -> list[tuple[str, bytes]]:
    try:
        images = [media.to_upload("b64_json", item["b64_json"]) for item in jsoncodec.decode(body)["data"]]
    except (BadRequestError, LookupError, TypeError, AttributeError):
        images = []
    if not images:
        raise BadGatewayError("The engine's reply holds no media to store.", param="output")
    return [(image.content_type or media.UNKNOWN_TYPE, b"".join(image.chunks)) for image in images]
