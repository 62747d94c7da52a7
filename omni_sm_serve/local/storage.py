"""S3 for async invocations: whichever service boto3 finds, which AWS_ENDPOINT_URL_S3 can name."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from omni_sm_serve.errors import OmniError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class StorageError(OmniError):
    pass


class Storage:
    async def read(self, uri: str, limit: int) -> bytes:
        with _explained(f"Cannot read {uri}"):
            return await asyncio.to_thread(self._read, uri, limit)

    async def write(self, uri: str, data: bytes, content_type: str) -> None:
        with _explained(f"Cannot write {uri}"):
            await asyncio.to_thread(self._write, uri, data, content_type)

    @cached_property
    def _client(self) -> "S3Client":
        return boto3.Session().client("s3")

    def _read(self, uri: str, limit: int) -> bytes:
        bucket, key = split(uri)
        found = self._client.get_object(Bucket=bucket, Key=key)
        with contextlib.closing(found["Body"]) as body:
            if found["ContentLength"] > limit:
                raise StorageError(f"{uri} has {found['ContentLength']:,} bytes; the limit is {limit:,}.")
            return body.read()

    def _write(self, uri: str, data: bytes, content_type: str) -> None:
        bucket, key = split(uri)
        self._client.put_object(Bucket=bucket, Key=key, Body=data, ContentType=content_type)


def split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError, ValueError) as error:  # ValueError: a malformed AWS_ENDPOINT_URL_S3
        raise StorageError(f"{failure}: {error}") from None
