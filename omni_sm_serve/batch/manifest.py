"""Writes the results and their manifest, from which a rerun knows what is missing. The manifest is a stored format."""

import contextlib
import fcntl
import json
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omni_sm_serve.aws.runtime.result import Media
from omni_sm_serve.batch.lines import Line
from omni_sm_serve.errors import OmniError

NAME = "manifest.jsonl"
_FORMAT = 1

Entry = dict[str, Any]


class Manifest:
    """Records the status of each request.

    A run appends each change, and a request's last entry counts. The file is compacted before and after a run.
    """

    def __init__(self, folder: Path, lines: Sequence[Line], target: str) -> None:
        self._folder = folder
        self._target = target.rpartition("@")[2]  # a URL may hold a password
        self.path = folder / NAME
        self._lock = threading.Lock()
        self._is_closed = False
        # Entries are indexed by the request's key, or by the line number for an invalid line.
        self._entries: dict[str | int, Entry] = {}
        # Maps each id, and each S3 object, to the key of the request whose result it holds.
        self._owners: dict[tuple[str, str], str] = {}
        numbers = {line.key: line.number for line in lines if not line.problem}
        for entry in self._stored():
            if entry["key"]:
                self._enter(entry | {"line": numbers.get(entry["key"])})
        # A result whose line has left the file is still in the folder, and so stays listed.
        self._entries = {key: entry for key, entry in self._entries.items() if entry["line"] or _holds_work(entry)}

    def other_targets(self) -> list[str]:
        """Returns the other targets whose earlier results count as done in this run."""
        done = [entry for entry in self._entries.values() if entry["line"] and entry["status"] == "done"]
        return sorted({entry.get("target", self._target) for entry in done} - {self._target})

    def token(self, line: Line) -> str | None:
        """Returns the token of the line's earlier submission to this target, whose result may still be collected."""
        entry = self._entries.get(line.key, {})
        return entry.get("token") if entry.get("target") == self._target else None

    def is_done(self, line: Line) -> bool:
        entry = self._entries.get(line.key, {})
        files = (self._folder / name for name in entry.get("files", ()))
        return entry.get("status") == "done" and all(file.is_file() and file.stat().st_size for file in files)

    def save(self, line: Line, media: Sequence[Media], *, is_whole: bool) -> list[str]:
        """Writes the media and returns the file names.

        A partial result gets other names, so that it never overwrites an earlier success.
        """
        stem = line.name if is_whole else f"{line.name}~part-{line.key[:8]}"
        names = [
            f"{stem}.{index}{item.suffix}" if len(media) > 1 else stem + item.suffix for index, item in enumerate(media)
        ]
        for name, item in zip(names, media, strict=True):
            _write_atomically(self._folder / name, item.data)
        return names

    def record(self, line: Line, status: str, files: Sequence[str] = (), **details: Any) -> None:
        entry = {"line": line.number, "id": line.id, "status": status, "files": list(files)}
        entry |= {name: value for name, value in (details | {"output": line.output}).items() if value}
        entry |= {"target": self._target, "key": line.key, "format": _FORMAT}
        with self._lock:
            is_submitted_elsewhere = "token" in self._entries.get(line.key, {}) and not self.token(line)
            if self._is_closed or (is_submitted_elsewhere and status == "failed" and not files):
                return
            self._enter(entry)
            with self.path.open("ab") as file:
                file.write(_encoded(entry))

    def _enter(self, entry: Entry) -> None:
        """Adds an entry, and drops the earlier one whose id or S3 object it takes over.

        Any request but one refused with a 4xx may have written its object, and so takes it over.
        """
        if entry["status"] == "done":
            self._take(entry, "id")
        if not 400 <= entry.get("code", 0) < 500:
            self._take(entry, "output")
        self._entries[entry["key"] or entry["line"]] = entry

    def _take(self, entry: Entry, field: str) -> None:
        if entry.get(field) is not None:
            place = field, str(entry[field])
            self._entries.pop(self._owners.get(place, ""), None)
            self._owners[place] = entry["key"]

    def compact(self, *, close: bool = False) -> None:
        with self._lock:
            self._is_closed = close
            entries = sorted(self._entries.values(), key=lambda entry: entry["line"] or float("inf"))
            _write_atomically(self.path, b"".join(map(_encoded, entries)))

    def _stored(self) -> Iterator[Entry]:
        texts = self.path.read_bytes().split(b"\n") if self.path.exists() else []
        for number, text in enumerate(texts, 1):
            try:
                entry = json.loads(text)
            except ValueError:
                if number == len(texts) or not text.strip():  # a run that was killed may have left half a line
                    continue
                entry = None
            if not (isinstance(entry, dict) and entry.get("format") == _FORMAT and "key" in entry):
                raise OmniError(
                    f"Line {number} of {self.path} is damaged, or was not written by this release's `batch`. "
                    "Repair or remove it, or choose another --out."
                )
            yield entry


def _holds_work(entry: Entry) -> bool:
    return entry["status"] != "failed" or bool(entry["files"] or entry.get("token"))


def _encoded(entry: Entry) -> bytes:
    return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)


@contextlib.contextmanager
def opened(folder: Path, lines: Sequence[Line], target: str) -> Iterator[Manifest]:
    """Locks the folder against other runs, and yields its manifest."""
    try:
        with contextlib.ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            manifest = Manifest(folder, lines, target)
            manifest.compact()
            stack.callback(manifest.compact, close=True)
            yield manifest
    except BlockingIOError:
        raise OmniError(f"Another batch is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise OmniError(f"--out {folder} cannot be used: {error.strerror}.") from None
