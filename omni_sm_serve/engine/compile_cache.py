"""Keeps the engine's compiled code in the store for the next instance. A failure here only slows start-up."""

import contextlib
import fcntl
import hashlib
import io
import os
import shutil
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

from omni_sm_serve.engine import caches
from omni_sm_serve.engine.fingerprint import fingerprint
from omni_sm_serve.logs import log
from omni_sm_serve.protocol.limits import MIB
from omni_sm_serve.settings import Settings
from omni_sm_serve.store import records
from omni_sm_serve.store.base import ChangedError, Item, Store

# Each variable, and the folder that it gets.
CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "VLLM_CACHE_ROOT": "vllm",
    "CUDA_CACHE_PATH": "cuda",
}
_LARGEST = 2048 * MIB  # unpacked
# Nothing else starts meanwhile, and compiling would take about as long.
_DOWNLOAD_SECONDS = 30.0


class CompileCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._folder: Path | None = None
        self._key = ""
        # Each server on this machine that uses the folder holds one.
        self._lock: int | None = None
        # The version in the store, and whether that is intact.
        self._version: str | None = None
        self._is_stored = False
        # Whether the engine begins with files, be they from the store or left on this disk.
        self._is_inherited = False
        self._has_served = False
        self._is_discarded = False

    def restore(self, settings: Settings, version: str) -> dict[str, str]:
        """Unpacks the stored cache, and returns the variables that point the engine at it.

        They replace any that are set already, as a base image's own folders would leave the store without the code.
        """
        with _best_effort("used"):
            home = caches.own_folder(os.environ)
            home.mkdir(parents=True, exist_ok=True, mode=0o700)
            name = fingerprint(settings, version, home)
            self._lock = self._lock or _shared_lock(home / f"{name}.lock")
            self._folder, self._key = home / name, records.COMPILED + name
        if not (folder := self._folder):
            return {}
        if not self._is_discarded:
            with _best_effort("restored"):
                self._unpack_into(folder)
            self._is_inherited = os.path.exists(folder)
        return {variable: str(folder / name) for variable, name in CACHES.items()}

    def note_ready(self) -> None:
        self._has_served = True
        if self._folder and not self._is_stored:
            _in_background(self._save, self._folder)

    @property
    def may_be_at_fault(self) -> bool:
        """Says whether the cache may have caused a failed start. A checksum does not show that it was packed intact."""
        return self._is_inherited and not self._has_served and self._lock is not None and _is_alone(self._lock)

    def discard(self) -> None:
        """Removes the cache from the disk and from the store, where it would cost every instance a failed start."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        if self._is_stored:
            _in_background(self._remove)
        self._is_stored = self._is_inherited = False
        self._is_discarded = True

    def _remove(self) -> None:
        with _best_effort("removed"), contextlib.suppress(ChangedError):
            self._store.delete(self._key, self._version)
            self._version = None

    def _unpack_into(self, folder: Path) -> None:
        started = time.monotonic()
        if (item := _read_with_timeout(self._store.read, self._key)) is None:
            log.info("The store has no compile cache for this GPU, model and flags yet.")
            return
        self._version = item.version
        record, archive = records.unpack(self._key, item.data, records.Archive)
        if hashlib.sha256(archive).hexdigest() != record.sha256:
            raise records.UnreadableError("It is damaged, and will be replaced.")
        if not folder.exists():  # if it exists, another server on this machine may be using it
            with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:
                with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                    tar.extractall(draft := Path(drafts, "cache"), filter="data")
                draft.rename(folder)
        self._is_stored = True
        _report("Restored", len(archive), started)

    def _save(self, folder: Path) -> None:
        started, buffer = time.monotonic(), io.BytesIO()
        with _best_effort("stored"), contextlib.suppress(ChangedError):  # another instance was first
            files = [file for file in sorted(folder.rglob("*")) if file.is_file() and file.suffix != ".lock"]
            if not files:
                return
            if sum(file.stat().st_size for file in files) > _LARGEST:
                raise ValueError(f"It has over {_LARGEST // MIB:,} MiB.")
            with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1, dereference=True) as tar:
                for file in files:
                    tar.add(file, file.relative_to(folder))
            archive = buffer.getvalue()
            record = records.Archive(sha256=hashlib.sha256(archive).hexdigest())
            self._store.write(self._key, records.pack(record, archive), self._version)
            _report("Stored", len(archive), started)


def _shared_lock(path: Path) -> int:
    """Takes a shared lock that is held for as long as this process lives."""
    path.mkdir(exist_ok=True)
    fcntl.flock(lock := os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
    return lock


def _is_alone(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    finally:
        fcntl.flock(lock, fcntl.LOCK_SH)
    return True


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="omni-sm-cache", daemon=True).start()


def _read_with_timeout(read: Callable[[str], Item | None], key: str) -> Item | None:
    outcome: Future[Item | None] = Future()

    def run() -> None:
        try:
            outcome.set_result(read(key))
        except Exception as error:
            outcome.set_exception(error)

    _in_background(run)
    try:
        return outcome.result(_DOWNLOAD_SECONDS)
    except TimeoutError:
        raise TimeoutError(f"It did not arrive within {_DOWNLOAD_SECONDS:g} s.") from None


def _report(verb: str, size: int, started: float) -> None:
    log.info("%s the compile cache: %.1f MB in %.1f s.", verb, size / MIB, time.monotonic() - started)


@contextlib.contextmanager
def _best_effort(verb: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("The compile cache could not be %s, which costs only time. %s", verb, error)
