"""Implements the store in a directory, for servers on one machine."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from omni_sm_serve.errors import StoreError
from omni_sm_serve.store.base import ChangedError, Item, StoredKey

_DRAFTS = ".drafts"
_ABANDONED_SECONDS = 3600


class Directory:
    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location)

    def create(self) -> None:
        with _explained("make its directory"):
            (self._root / _DRAFTS).mkdir(parents=True, exist_ok=True)
            for draft in (self._root / _DRAFTS).iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:  # its writer was killed
                        shutil.rmtree(draft, ignore_errors=True)

    def read(self, key: str, most: int | None = None, start: int = 0) -> Item | None:
        with _explained(f"read {key}"):
            try:
                with (self._root / key).open("rb") as file:
                    file.seek(start)
                    return Item(file.read(most), _version(status := os.fstat(file.fileno())), status.st_size)
            except FileNotFoundError:
                self._check_exists()
                return None

    def write(self, key: str, data: bytes, replacing: str | None) -> str:
        path = self._root / key
        with _explained(f"write {key}"), tempfile.TemporaryDirectory(dir=self._root / _DRAFTS) as drafts:
            draft = Path(drafts, "draft")
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.utime(draft, ns=(time.time_ns(),) * 2)  # the file system's own clock ticks too slowly for a version
                os.fsync(file.fileno())
            version = _version(draft.stat())
            with self._locked(path.parent):
                if _version_at(path) != replacing:
                    raise ChangedError
                draft.replace(path)
            return version

    def delete(self, key: str, version: str | None = None) -> None:
        path = self._root / key
        with _explained(f"delete {key}"), self._locked(path.parent):
            if version and _version_at(path) != version:
                raise ChangedError
            path.unlink(missing_ok=True)

    def entries(self, folder: str, after: str = "", limit: int | None = None) -> list[StoredKey]:
        found: list[StoredKey] = []
        with _explained(f"list {folder}"):
            self._check_exists()
            for key in sorted(key for key in self._keys_in(folder) if key > after):
                if len(found) == limit:
                    break
                with contextlib.suppress(FileNotFoundError):
                    status = (self._root / key).stat()
                    found.append(StoredKey(key, status.st_mtime, status.st_size))
        return found

    def _keys_in(self, folder: str) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                yield from self._keys_in(f"{folder}{entry.name}/") if entry.is_dir() else [folder + entry.name]

    def _check_exists(self) -> None:
        """Raises if the store's directory has gone, as after an unmount, so that it does not read as empty."""
        (self._root / _DRAFTS).stat()

    @contextlib.contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        self._check_exists()
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_mtime_ns}"


def _version_at(path: Path) -> str | None:
    return _version(path.stat()) if path.exists() else None


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"The store could not {action}: {error.strerror}.") from None
