"""Lists, writes and deletes the objects under an artifact's prefix, each with a note of where it came from."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from boto3.session import Session
from s3transfer.futures import TransferFuture
from s3transfer.manager import TransferConfig, TransferManager
from s3transfer.subscribers import BaseSubscriber

from omni_sm_serve import s3
from omni_sm_serve.aws import sdk
from omni_sm_serve.packaging.files import CheckedReader, File, PackagingError

# A part is one request to the hub, and about eight are in memory at once.
PART_BYTES = 32 * 2**20
_PARTS_IN_FLIGHT = 6
_METADATA_PREFIX = "omni-sm-"


class Note(NamedTuple):
    """Holds an object's metadata. It is written with the object, so the two cannot disagree."""

    path: str
    origin: str
    checksum: str


class Prefix:
    def __init__(self, bucket: str, folder: str, session: Session) -> None:
        self._bucket, self._folder = bucket, folder
        self.uri = f"{s3.SCHEME}{bucket}/{folder}"
        with sdk.configuring():
            self._s3 = s3.client(session)

    def sizes(self) -> Iterator[tuple[str, int]]:
        with self._explained("list", ""):
            for page in self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._folder):
                yield from ((it["Key"].removeprefix(self._folder), it["Size"]) for it in page.get("Contents", ()))

    def note_of(self, path: str) -> Note | None:
        """Returns None for an object that `package` has not written, or has written as part of a prefix inside."""
        with self._explained("read", path):
            metadata = self._s3.head_object(Bucket=self._bucket, Key=self._folder + path)["Metadata"]
        lowered = {name.lower(): value for name, value in metadata.items()}
        note = Note(*(unquote(lowered.get(_METADATA_PREFIX + name, "")) for name in Note._fields))
        return note if note.path == path else None

    def check_writable(self, path: str) -> None:
        """Begins an upload and withdraws it, which changes no object."""
        with self._explained("write", path):
            begun = self._s3.create_multipart_upload(Bucket=self._bucket, Key=self._folder + path)
            self._s3.abort_multipart_upload(Bucket=self._bucket, Key=begun["Key"], UploadId=begun["UploadId"])

    def delete(self, path: str) -> None:
        with self._explained("delete", path):
            self._s3.delete_object(Bucket=self._bucket, Key=self._folder + path)

    def upload(self, path: str, file: File, origin: str, on_bytes: Callable[[int], None]) -> None:
        note = Note(path, origin, file.checksum)._asdict()
        metadata = {_METADATA_PREFIX + name: quote(value, "/:", errors="replace") for name, value in note.items()}
        config = TransferConfig(PART_BYTES, PART_BYTES, max_in_memory_upload_chunks=_PARTS_IN_FLIGHT)
        body = _Body(file, on_bytes)
        with self._explained("write", path), TransferManager(self._s3, config) as manager:
            manager.upload(body, self._bucket, self._folder + path, {"Metadata": metadata}, [body]).result()  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _explained(self, verb: s3.Verb, path: str) -> Iterator[None]:
        try:
            with s3.explained(verb, self._bucket, self._folder + path):
                yield
        except s3.TransferError as error:
            raise PackagingError(f"Could not {verb} {self.uri}{path}. {error.detail}") from error


class _Body(BaseSubscriber):
    """Gives the transfer manager a file's bytes, and follows its progress."""

    def __init__(self, file: File, on_bytes: Callable[[int], None]) -> None:
        self._size = file.size
        self._reader = CheckedReader(file)
        self._on_bytes = on_bytes

    def on_queued(self, future: TransferFuture, **kwargs: Any) -> None:
        self._upload = future
        future.meta.provide_transfer_size(self._size)

    def on_progress(self, future: TransferFuture, bytes_transferred: int, **kwargs: Any) -> None:
        self._on_bytes(bytes_transferred)

    def read(self, amount: int = -1) -> bytes:
        # After a failed part or Ctrl-C, the manager would still read to the end.
        return b"" if self._upload.done() else self._reader.read(amount)
