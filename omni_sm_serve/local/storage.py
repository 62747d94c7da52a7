"""S3 for async invocations: whichever service boto3 finds, which AWS_ENDPOINT_URL_S3 can name."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from omni_sm_serve import s3
from omni_sm_serve.errors import OmniError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class StorageError(OmniError):
    pass


class Storage:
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
