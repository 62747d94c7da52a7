"""Implements the store under a prefix in S3."""

import contextlib
from collections.abc import Iterator
from threading import Lock
from typing import TYPE_CHECKING, Any

from omni_sm_serve import s3
from omni_sm_serve.errors import StoreError, StoreRefusalError
from omni_sm_serve.protocol import limits
from omni_sm_serve.store.base import ChangedError, Item, StoredKey

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_PAGE = 1000


class Bucket:
    def __init__(self, location: str) -> None:
        self.location = location
        self._bucket, self._prefix = s3.split(location)
        self._lock = Lock()
        self._s3: S3Client | None = None

    def create(self) -> None:
        """Does nothing, as an S3 prefix need not be created."""

    def read(self, key: str, most: int | None = None, start: int = 0) -> Item | None:
        part: dict[str, Any] = {"Range": f"bytes={start}-{start + most - 1}"} if most else {}
        with self._client_for("read", key) as client:
            try:
                reply = client.get_object(Bucket=self._bucket, Key=self._prefix + key, **part)
            except client.exceptions.NoSuchKey:
                return None
            except client.exceptions.ClientError as error:
                if error.response["Error"].get("Code") != "InvalidRange":
                    raise
                return self.read(key)  # the object is empty
            with contextlib.closing(reply["Body"]) as body:
                size = reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"]
                return Item(body.read(), reply["ETag"], int(size))

    def write(self, key: str, data: bytes, replacing: str | None) -> str:
        condition: dict[str, Any] = {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
        with self._client_for("write", key) as client:
            return client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data, **condition)["ETag"]

    def delete(self, key: str, version: str | None = None) -> None:
        condition: dict[str, Any] = {"IfMatch": version} if version else {}
        with self._client_for("delete", key) as client:
            client.delete_object(Bucket=self._bucket, Key=self._prefix + key, **condition)

    def entries(self, folder: str, after: str = "", limit: int | None = None) -> list[StoredKey]:
        with self._client_for("list", folder) as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket,
                Prefix=self._prefix + folder,
                StartAfter=self._prefix + (after or folder),  # this also skips the S3 console's folder marker
                PaginationConfig={"PageSize": min(limit or _PAGE, _PAGE)} | ({"MaxItems": limit} if limit else {}),  # type: ignore[arg-type]
            )
            found = [item for page in pages for item in page.get("Contents", ())]
        return [
            StoredKey(item["Key"].removeprefix(self._prefix), item["LastModified"].timestamp(), item["Size"])
            for item in found
        ]

    def link_to(self, key: str, content_type: str, seconds: int) -> str:
        """Returns a presigned URL, with which anyone can download the object for this long."""
        with self._client_for("read", key) as client:
            names = {"Bucket": self._bucket, "Key": self._prefix + key, "ResponseContentType": content_type}
            return client.generate_presigned_url("get_object", names, seconds)

    @contextlib.contextmanager
    def _client_for(self, verb: s3.Verb, key: str) -> Iterator["S3Client"]:
        try:
            with s3.explained(verb, self._bucket, self._prefix + key):
                yield self._client()
        except s3.TransferError as error:
            if error.code in s3.CHANGED:
                raise ChangedError from None
            error.log_withheld()
            raise (StoreRefusalError if isinstance(error, s3.RefusedError) else StoreError)(str(error)) from None

    def _client(self) -> "S3Client":
        with self._lock:
            if self._s3 is None:
                self._s3 = s3.client(
                    None,
                    signature_version="s3v4",  # boto3 would presign with version 2, which new buckets and KMS refuse
                    max_pool_connections=limits.S3_TRANSFERS,
                    connect_timeout=3,
                    read_timeout=limits.STORE_SECONDS,
                    retries={"mode": "standard", "total_max_attempts": 3},
                )
            return self._s3
