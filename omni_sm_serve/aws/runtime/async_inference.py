"""Implements asynchronous inference: it queues the request with SageMaker, and then polls S3 for the outcome."""

import contextlib
import posixpath
import re
import uuid
from functools import cached_property
from typing import TYPE_CHECKING, Any

from boto3.session import Session
from botocore.exceptions import BotoCoreError, ClientError

from omni_sm_serve import s3
from omni_sm_serve.aws import features
from omni_sm_serve.aws.runtime import transport
from omni_sm_serve.aws.runtime.receipts import Receipt
from omni_sm_serve.aws.runtime.transport import Reply
from omni_sm_serve.aws.sdk import LONGEST_CALL_SECONDS, configuring
from omni_sm_serve.errors import InvocationError
from omni_sm_serve.protocol.error_shape import read_engine_error

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_sagemaker_runtime import SageMakerRuntimeClient

_INLINE_BYTES = 128_000


class AsyncInference:
    def __init__(self, session: Session, runtime: "SageMakerRuntimeClient") -> None:
        self._session = session
        self._runtime = runtime

    @cached_property
    def _s3(self) -> "S3Client":
        with configuring():
            return s3.client(self._session)

    def enqueue(self, parameters: dict[str, Any], body: bytes, s3_input: str | None) -> Receipt:
        _ = self._s3  # fail now if there can be no S3 client, as the result could not be collected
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
        return Receipt(
            kind="async",
            id=job["InferenceId"],
            location=job["OutputLocation"],
            failure=job.get("FailureLocation"),
            staged=staged,
        )

    def outcome(self, receipt: Receipt) -> Reply | InvocationError | None:
        """Returns the reply or the failure, or None while S3 has neither.

        The uploaded request is deleted only once there is an outcome.
        """
        try:
            found: Reply | InvocationError | None = self._read(receipt.location)
            if not found and receipt.failure and (failed := self._read(receipt.failure)):
                found = _failure(failed.body)
        except s3.TransferError as error:
            raise InvocationError(
                f"Could not poll for the result: {error.detail.rstrip('.')}. {receipt.location_hint}"
            ) from error.__cause__
        if found:
            self._discard(receipt.staged)
        return found

    def _stage(self, body: bytes, prefix: str | None) -> str | None:
        """Uploads the body under `prefix` and returns its URI.

        Without a prefix, it verifies that the body fits inline.
        """
        if prefix is None:
            if len(body) > _INLINE_BYTES:
                raise InvocationError(
                    f"The request has {len(body):,} bytes, and SageMaker takes at most {_INLINE_BYTES:,} inline. "
                    "Name a prefix that the endpoint can read with --s3-input."
                )
            features.INLINE_ASYNC.require()
            return None
        bucket, folder = s3.split(prefix)
        key = posixpath.join(folder, uuid.uuid4().hex)
        self._s3.put_object(Bucket=bucket, Key=key, Body=body)
        return f"s3://{bucket}/{key}"

    def _discard(self, location: str | None) -> None:
        if location:
            bucket, key = s3.split(location)
            with contextlib.suppress(BotoCoreError, ClientError):  # a failed clean-up must not lose the result
                self._s3.delete_object(Bucket=bucket, Key=key)

    def _read(self, location: str) -> Reply | None:
        bucket, key = s3.split(location)
        with s3.explained("read", bucket, key):
            try:
                found = self._s3.get_object(Bucket=bucket, Key=key)
            except self._s3.exceptions.NoSuchKey:
                return None
            return Reply(found.get("ContentType", ""), found["Body"].read())


def _failure(body: bytes) -> InvocationError:
    """Returns the error for a failure object.

    AWS does not document its format, but the gateway's own errors carry their status.
    """
    if status := re.search(rb'"code"\s*:\s*([45]\d\d)\b', body):
        return transport.status_error(int(status[1]), body)
    return InvocationError(f"The request failed: {read_engine_error(500, body)}")
