"""Defines the files of a model, wherever they are, and reads one while checking it against its checksum."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

from omni_sm_serve.errors import OmniError

SHA256, GIT_SHA1 = "sha256", "git-sha1"


class PackagingError(OmniError):
    """A model or an adapter could not be read, or does not belong in the prefix."""


@dataclass(frozen=True)
class File:
    # Where it is, for messages.
    location: str
    size: int
    opener: Callable[[], AbstractContextManager[BinaryIO]]
    # The checksum that its source states, as KIND:HEX.
    stated_checksum: str | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with self.opener() as stream:
                yield stream
        except OSError as error:
            raise PackagingError(f"Could not read {self.location}: {error.strerror or error}.") from error

    @cached_property
    def checksum(self) -> str:
        if self.stated_checksum:
            return self.stated_checksum
        with self.open() as stream:
            return f"{SHA256}:{hashlib.file_digest(stream, SHA256).hexdigest()}"  # type: ignore[call-overload]

    def json(self) -> dict[str, Any]:
        with self.open() as stream:
            data = stream.read()
        try:
            return dict(json.loads(data.decode().strip() or "{}"))
        except (ValueError, TypeError) as error:
            raise PackagingError(f"The engine needs {self.location} as a JSON object in plain UTF-8: {error}") from None


@dataclass(frozen=True)
class Source:
    """Lists a folder or a hub repository."""

    # The hub id, or the folder's absolute path.
    origin: str
    # What the model is called: its hub id where that is known, and otherwise its folder's name.
    name: str
    # The files, by their relative paths.
    files: dict[str, File]
    # The commit, if it is on the hub.
    revision: str | None = None


class CheckedReader:
    """Reads a file once. In place of its last bytes it raises, unless all of them have the expected checksum."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._kind, _, self._expected = file.checksum.partition(":")
        self._hash = hashlib.sha1(b"blob %d\0" % file.size) if self._kind == GIT_SHA1 else hashlib.sha256()
        self._position = 0

    def read(self, amount: int = -1) -> bytes:
        left = self._file.size - self._position
        amount = left if amount < 0 else min(amount, left)
        if amount <= 0:
            return b""
        with self._file.open() as stream:
            stream.seek(self._position)
            data = stream.read(amount)
        self._hash.update(data)
        self._position += amount
        if len(data) != amount or (amount == left and self._hash.hexdigest() != self._expected):
            raise PackagingError(f"{self._file.location} has changed, or was damaged on its way.")
        return data
