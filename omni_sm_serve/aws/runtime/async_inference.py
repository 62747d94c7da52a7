"""Asynchronous inference: hand the request to SageMaker's queue, then watch S3 for the outcome."""

import contextlib
import posixpath
import re
import time
import uuid
from functools import cached_property
from typing import TYPE_CHECKING, Any

from boto3.session import Session
from botocore.exceptions import BotoCoreError, ClientError

from omni_sm_serve import s3
from omni_sm_serve.aws.runtime import wire
from omni_sm_serve.aws.runtime.wire import Reply
from omni_sm_serve.aws.sdk import LONGEST_CALL_SECONDS, configuring
from omni_sm_serve.errors import InvocationError, InvocationTimeoutError
from omni_sm_serve.progress import Progress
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

    @cached_property
    def _s3(self) -> "S3Client":
        with configuring():
            return s3.client(self._session)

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
        bucket, folder = s3.split(prefix)
        key = posixpath.join(folder, uuid.uuid4().hex)
        self._s3.put_object(Bucket=bucket, Key=key, Body=body)
        return f"s3://{bucket}/{key}"

    def _discard(self, location: str | None) -> None:
        if location:
            bucket, key = s3.split(location)
            with contextlib.suppress(BotoCoreError, ClientError):  # not worth losing the result for
                self._s3.delete_object(Bucket=bucket, Key=key)

    def _wait(self, output: str, failure: str | None, on_progress: Progress) -> tuple[bool, Reply]:
        deadline = time.monotonic() + self._timeout
        pause = _FIRST_PAUSE
        later = f"The request was not sent again. Its result will be at {output}"
        while True:
            on_progress(f"Waiting for {output}")
            try:
                outcome = self._outcome(output, failure)
            except s3.TransferError as error:
                raise InvocationError(
                    "Could not look for the result, which takes s3:GetObject and s3:ListBucket: "
                    f"{error.__cause__}. {later}"
                ) from error.__cause__
            if outcome:
                return outcome
            left = deadline - time.monotonic()
            if left <= 0:
                blind = "" if failure else " The endpoint has no S3FailurePath, so a failure shows only in its log."
                raise InvocationTimeoutError(f"No result after {self._timeout:g} s.{blind} {later}")
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _outcome(self, output: str, failure: str | None) -> tuple[bool, Reply] | None:
        """Whether the request succeeded, and what was stored. None while neither object is there."""
        if reply := self._read(output):
            return True, reply
        if not failure:
            return None
        if reply := self._read(failure):
            return False, reply
        return None

    def _read(self, location: str) -> Reply | None:
        bucket, key = s3.split(location)
        with s3.explained("read", bucket, key):
            try:
                found = self._s3.get_object(Bucket=bucket, Key=key)
            except self._s3.exceptions.NoSuchKey:
                return None
            return Reply(found.get("ContentType", ""), found["Body"].read())


def _failure(body: bytes) -> InvocationError:
    """AWS does not document what a failure's object holds. The gateway's own errors carry their status."""
    if status := re.search(rb'"code"\s*:\s*([45]\d\d)\b', body):
        return wire.refusal(int(status[1]), body)
    return InvocationError(f"The request failed: {read_engine_error(500, body)}")
