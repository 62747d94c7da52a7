"""Implements InvokeEndpointAsync: it answers 202, calls the container later, and writes the outcome to S3."""

import asyncio
import contextlib
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from omni_sm_serve import s3
from omni_sm_serve.errors import OmniError, quoted
from omni_sm_serve.local import limits, parameters
from omni_sm_serve.local.api_errors import ModelError, ValidationError
from omni_sm_serve.local.container import ModelContainer
from omni_sm_serve.logs import log

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


@dataclass(frozen=True)
class _Job:
    headers: dict[str, str]
    source: str | bytes  # a location, or the body itself
    output: str
    failure: str
    timeout: int
    ttl: int


class AsyncQueue:
    """Accepts async invocations, and runs a few at a time in the background."""

    def __init__(self, container: ModelContainer, output: str | None) -> None:
        if output is not None and not re.fullmatch(r"s3://[\w.-]+(/[ -~]*)?", output, re.ASCII):
            raise OmniError(f"The async output must look like s3://BUCKET/PREFIX; got {quoted(output)}.")
        self._container = container
        self._output = output
        self._storage = Storage()
        self._slots = asyncio.Semaphore(limits.ASYNC_CONCURRENCY)
        self._tasks: set[asyncio.Task[None]] = set()

    async def invoke(self, request: Request) -> Response:
        job = self._job(request, await parameters.read_body(request, limits.ASYNC_INLINE_BYTES))
        task = asyncio.create_task(self._run(job))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        locations = {"X-Amzn-SageMaker-OutputLocation": job.output, "X-Amzn-SageMaker-FailureLocation": job.failure}
        return JSONResponse({"InferenceId": job.headers[parameters.INFERENCE_ID.header]}, 202, locations)

    def _job(self, request: Request, body: bytes) -> _Job:
        parameters.ENDPOINT.read(request.path_params)
        given, unique = request.headers, str(uuid.uuid4())
        location = parameters.INPUT_LOCATION.read(given)
        if bool(location) == bool(body):
            raise ValidationError("Give either InputLocation or Body, and not both.")
        root = self._root(location)
        extension = (parameters.OUTPUT_EXTENSION.read(given) or "").strip("/")
        name = parameters.FILENAME.read(given) or f"{unique}.out"
        return _Job(
            headers={parameters.INFERENCE_ID.header: unique}
            | parameters.for_container(parameters.ASYNC_REQUEST, given),
            source=location or body,
            output="/".join(filter(None, [root, "output", extension, name])),
            failure=f"{root}/failure/{unique}-error.out",
            timeout=parameters.INVOCATION_TIMEOUT.read(given) or limits.ASYNC_TIMEOUT_SECONDS,
            ttl=parameters.REQUEST_TTL.read(given) or limits.ASYNC_TTL_SECONDS,
        )

    def _root(self, location: str | None) -> str:
        if self._output:
            return self._output.rstrip("/")
        if not location:
            raise ValidationError(
                "There is no S3 bucket for the result. Use InputLocation, or start `local` with --async-output."
            )
        try:
            bucket, _ = s3.split(location)
        except s3.LocationError as error:
            raise ValidationError(f"InputLocation: {error}") from None
        return f"s3://{bucket}/async"

    async def _run(self, job: _Job) -> None:
        try:
            await self._process_in_turn(job)
        except ModelError as error:
            await self._fail(job, str(error.members["OriginalMessage"]))
        except StorageError as error:
            await self._fail(job, str(error))
        except TimeoutError:
            await self._fail(job, f"The request expired after {job.ttl} s in the queue.")

    async def _process_in_turn(self, job: _Job) -> None:
        await asyncio.wait_for(self._slots.acquire(), job.ttl)
        try:
            await self._process(job)
        finally:
            self._slots.release()

    async def _process(self, job: _Job) -> None:
        source = job.source
        body = await self._storage.read(source, limits.ASYNC_INPUT_BYTES) if isinstance(source, str) else source
        headers, content = await self._container.invoke(job.headers, body, job.timeout)
        if "content-length" not in headers:
            raise ModelError("The container's reply has no Content-Length. An async invocation cannot stream.")
        await self._storage.write(job.output, content, headers.get("content-type", "application/octet-stream"))

    async def _fail(self, job: _Job, reason: str) -> None:
        try:
            await self._storage.write(job.failure, reason.encode(), "text/plain; charset=utf-8")
        except StorageError as error:
            log.error(
                "An async invocation failed, and the failure could not be written to S3. %s The failure: %s",
                error,
                reason,
            )


class StorageError(OmniError):
    pass


class Storage:
    """Reads and writes objects in whichever S3 service boto3 finds, which AWS_ENDPOINT_URL_S3 can name."""

    async def read(self, uri: str, limit: int) -> bytes:
        return await asyncio.to_thread(self._read, uri, limit)

    async def write(self, uri: str, data: bytes, content_type: str) -> None:
        await asyncio.to_thread(self._write, uri, data, content_type)

    @cached_property
    def _client(self) -> "S3Client":
        return s3.client()

    def _read(self, uri: str, limit: int) -> bytes:
        with _transfer("read", uri) as (bucket, key):
            found = self._client.get_object(Bucket=bucket, Key=key)
            with contextlib.closing(found["Body"]) as body:
                if found["ContentLength"] > limit:
                    raise StorageError(f"{uri} has {found['ContentLength']:,} bytes; the limit is {limit:,}.")
                return body.read()

    def _write(self, uri: str, data: bytes, content_type: str) -> None:
        with _transfer("write", uri) as (bucket, key):
            self._client.put_object(Bucket=bucket, Key=key, Body=data, ContentType=content_type)


@contextlib.contextmanager
def _transfer(verb: Literal["read", "write"], uri: str) -> Iterator[tuple[str, str]]:
    """Yields the bucket and the key."""
    try:
        bucket, key = s3.split(uri)
        with s3.explained(verb, bucket, key):
            yield bucket, key
    except s3.LocationError as error:
        raise StorageError(f"Cannot {verb} {uri}: {error}") from None
    except s3.TransferError as error:
        raise StorageError(f"Cannot {verb} {uri}: {error.detail}") from None
