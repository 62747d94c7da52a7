"""Lists and copies the files under OMNI_SM_ADAPTERS, in S3 or in a directory. Every call blocks."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from omni_sm_serve import s3
from omni_sm_serve.errors import BadGatewayError, OmniError
from omni_sm_serve.protocol import limits

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_LAST_CHARACTER = "\U0010ffff"


class LibraryError(BadGatewayError):
    """OMNI_SM_ADAPTERS could not be read."""


class FileChangedError(OmniError):
    """A file was replaced or deleted between its listing and the end of its copy."""


class File(NamedTuple):
    """Describes a file or, if its key ends in a slash, a folder. The key is relative to OMNI_SM_ADAPTERS."""

    key: str
    # It changes with the content.
    tag: str = ""
    size: int = 0
    modified: float = 0.0

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]


class Files(Protocol):
    def stat(self, key: str) -> File | None: ...

    def children(self, folder: str, after: str, limit: int) -> list[File]:
        """Lists the files and folders in a folder whose keys follow `after`, in order."""

    def copy(self, file: File, target: Path) -> None: ...


def open_files(location: str) -> Files:
    return _InBucket(location) if location.startswith(s3.SCHEME) else _InDirectory(Path(location))


class _InBucket:
    def __init__(self, location: str) -> None:
        self._bucket, self._prefix = s3.split(location)
        self._s3 = s3.client(
            max_pool_connections=limits.S3_TRANSFERS,
            connect_timeout=3,
            read_timeout=limits.STORE_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 2},
        )

    def stat(self, key: str) -> File | None:
        with self._client_for("read", key) as client:
            try:
                head = client.head_object(Bucket=self._bucket, Key=self._prefix + key)
            except client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                    return None
                raise
        return File(key, head["ETag"], head["ContentLength"], head["LastModified"].timestamp())

    def children(self, folder: str, after: str, limit: int) -> list[File]:
        start = after + _LAST_CHARACTER if after.endswith("/") else after or folder
        with self._client_for("list", folder) as client:
            page = client.list_objects_v2(
                Bucket=self._bucket,
                Prefix=self._prefix + folder,
                Delimiter="/",
                MaxKeys=limit,
                **{"StartAfter": self._prefix + start} if self._prefix + start else {},  # type: ignore[arg-type]
            )
        found = [File(item["Prefix"]) for item in page.get("CommonPrefixes", ())]
        found += [
            File(it["Key"], it["ETag"], it["Size"], it["LastModified"].timestamp()) for it in page.get("Contents", ())
        ]
        return sorted(file._replace(key=file.key.removeprefix(self._prefix)) for file in found)

    def copy(self, file: File, target: Path) -> None:
        with self._client_for("read", file.key) as client:
            reply = client.get_object(Bucket=self._bucket, Key=self._prefix + file.key, IfMatch=file.tag)
            with contextlib.closing(reply["Body"]) as body, target.open("wb") as written:
                shutil.copyfileobj(body, written, limits.MIB)

    @contextlib.contextmanager
    def _client_for(self, verb: s3.Verb, key: str) -> Iterator["S3Client"]:
        try:
            with s3.explained(verb, self._bucket, self._prefix + key):
                yield self._s3
        except s3.TransferError as error:
            error.log_withheld()
            raise (FileChangedError if error.code in s3.CHANGED else LibraryError)(str(error)) from None


class _InDirectory:
    def __init__(self, root: Path) -> None:
        self._root = root

    def stat(self, key: str) -> File | None:
        with self._explained():
            return _file(key, (self._root / key).stat()) if (self._root / key).is_file() else None
        return None

    def children(self, folder: str, after: str, limit: int) -> list[File]:
        with self._explained(), os.scandir(self._root / folder) as entries:
            keys = sorted(folder + entry.name + "/" * entry.is_dir() for entry in entries)
            return [self.stat(key) or File(key) for key in [key for key in keys if key > after][:limit]]
        return []

    def copy(self, file: File, target: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(self._root / file.key, target)
        if self.stat(file.key) != file:
            raise FileChangedError

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Ends the block quietly for a path that is missing, unless the whole directory is, as after an unmount."""
        try:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                yield
            os.scandir(self._root).close()
        except OSError as error:
            raise LibraryError(f"Could not read {self._root}: {error.strerror}.") from None


def _file(key: str, status: os.stat_result) -> File:
    return File(key, f"{status.st_ino}-{status.st_size}-{status.st_ctime_ns}", status.st_size, status.st_ctime)
