"""Asynchronous inference: hand the request to SageMaker's queue, then watch S3 for the outcome."""

import contextlib
import posixpath
import re
import time
import uuid
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING, Any

from boto3.session import Session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from omni_sm_serve.aws.runtime import wire
from omni_sm_serve.aws.runtime.wire import Reply
from omni_sm_serve.aws.sdk import LONGEST_CALL_SECONDS, Progress, configuring, split_s3
from omni_sm_serve.errors import InvocationError, InvocationTimeoutError
from omni_sm_serve.protocol.error_shape import read_engine_error

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_sagemaker_runtime import SageMakerRuntimeClient

_INLINE_BYTES = 128_000
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class AsyncInference:
    def __init__(self, session: Session, runtime: "SageMakerRuntimeClient", timeout: float) -> None:
        self._session = session
        self._runtime = runtime
        self._timeout = timeout
        self._lock = Lock()

    @cached_property
    def _s3(self) -> "S3Client":
        with self._lock, configuring():  # a session must not make clients in two threads at once
            return self._session.client("s3", config=Config(retries={"mode": "standard"}))

    def call(self, parameters: dict[str, Any], body: bytes, s3_input: str | None, on_progress: Progress) -> Reply:
        """An uploaded request is removed once SageMaker is known to be done with it, and not before."""
        _ = self._s3  # so that nothing is generated for a caller who could not collect it
        staged = self._stage(body, s3_input)
        source: dict[str, Any] = {"InputLocation": staged} if staged else {"Body": body or b"{}"}
        try:
            job = self._runtime.invoke_endpoint_async(
                **parameters, **source, InvocationTimeoutSeconds=LONGEST_CALL_SECONDS
            )
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] < 500:
                self._discard(staged)
            raise
        succeeded, reply = self._wait(job["OutputLocation"], job.get("FailureLocation"), on_progress)
        self._discard(staged)
        if not succeeded:
            raise _failure(reply.body)
        return reply

    def _stage(self, body: bytes, prefix: str | None) -> str | None:
        if prefix is None:
            if len(body) > _INLINE_BYTES:
                raise InvocationError(
                    f"The request has {len(body):,} bytes, and SageMaker takes at most {_INLINE_BYTES:,} inline. "
                    "Name a prefix that the endpoint can read with --s3-input."
                )
            return None
        bucket, folder = split_s3(prefix)
        key = posixpath.join(folder, uuid.uuid4().hex)
        self._s3.put_object(Bucket=bucket, Key=key, Body=body)
        return f"s3://{bucket}/{key}"

    def _discard(self, location: str | None) -> None:
        if location:
            bucket, key = split_s3(location)
            with contextlib.suppress(BotoCoreError, ClientError):  # not worth losing the result for
                self._s3.delete_object(Bucket=bucket, Key=key)

    def _wait(self, output: str, failure: str | None, on_progress: Progress) -> tuple[bool, Reply]:
        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
        later = f"The request was not sent again. Its result will be at {output}"
        while True:
            on_progress(f"Waiting for {output}")
            try:
                if reply := self._read(output):
                    return True, reply
                if failure and (reply := self._read(failure)):
                    return False, reply
            except (BotoCoreError, ClientError) as error:
                raise InvocationError(
                    f"Could not look for the result, which takes s3:GetObject and s3:ListBucket: {error}. {later}"
                ) from error
            if (left := deadline - time.monotonic()) <= 0:
                blind = "" if failure else " The endpoint has no S3FailurePath, so a failure shows only in its log."
                raise InvocationTimeoutError(f"No result after {self._timeout:g} s.{blind} {later}")
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _read(self, location: str) -> Reply | None:
        bucket, key = split_s3(location)
        try:
            found = self._s3.get_object(Bucket=bucket, Key=key)
        except self._s3.exceptions.NoSuchKey:
            return None
        return Reply(found.get("ContentType", ""), found["Body"].read())


def _failure(body: bytes) -> InvocationError:
    """AWS does not document what a failure's object holds. The gateway's own errors carry their status."""
    if status := re.search(rb'"code"\s*:\s*([45]\d\d)\b', body):
        return wire.refusal(int(status[1]), body)
    return InvocationError(f"The request failed: {read_engine_error(500, body)[0]}")
