"""Makes a prefix equal to an artifact, in an order that never leaves two models mixed or half of one able to start.

What is out of date is deleted before anything is sent. The engine's entry files are deleted first, and sent last.
"""

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rich.filesize import decimal

from omni_sm_serve.packaging import adapters
from omni_sm_serve.packaging.artifact import ENTRY_FILES, Artifact
from omni_sm_serve.packaging.files import PackagingError
from omni_sm_serve.progress import ProgressReporter

if TYPE_CHECKING:
    from omni_sm_serve.packaging.prefix import Prefix


@dataclass
class Changes:
    """Lists, in order, the paths to delete and those to send."""

    delete: list[str] = field(default_factory=list)
    send: list[str] = field(default_factory=list)
    # The adapters in the prefix that the artifact does not name. They stay.
    other_adapters: set[str] = field(default_factory=set)


def sync(artifact: Artifact, prefix: "Prefix", report: ProgressReporter) -> Changes:
    """Sends what is missing or has changed, and returns what it did."""
    for path, file in artifact.files.items():
        report("Computing checksums", path)
        _ = file.checksum  # a file that cannot be read must fail before anything is deleted
    report(f"Comparing with {prefix.uri}")
    changes = _changes(artifact, prefix)
    if changes.delete and changes.send:
        prefix.check_writable(changes.send[0])
    try:
        for path in changes.delete:
            report("Deleting what is out of date", path)
            prefix.delete(path)
        _send(artifact, prefix, changes.send, report)
    except PackagingError as error:
        raise PackagingError(f"{error}\nThe artifact is incomplete. Run the same command again to resume.") from error
    if changes.send and ((left := _changes(artifact, prefix)).send or left.delete):
        raise PackagingError(f"Something else has written to {prefix.uri} meanwhile. Run the same command again.")
    return changes


def _changes(artifact: Artifact, prefix: "Prefix") -> Changes:
    files, changes, current = artifact.files, Changes(), set()
    named = set(map(adapters.name_of, artifact.adapters))
    for path, size in prefix.sizes():
        adapter = adapters.name_of(path)
        if size == 0 and not _is_file(path):  # a folder object, as S3's console makes, fails a deployment
            changes.delete.append(path)
        elif adapter and adapter not in named:
            changes.other_adapters.add(adapter)
        elif (note := prefix.note_of(path)) is None:
            raise _occupied(prefix, f"{path}, which `package` has not put there as part of this artifact")
        elif path in files and (note.checksum, size) == (files[path].checksum, files[path].size):
            current.add(path)
        elif note.origin == artifact.source.origin:
            changes.delete.append(path)
        else:
            raise _occupied(prefix, f"another model, from {note.origin}")
    # The model and each adapter are units: when a file of one changes, the file that completes it goes too.
    changed = {adapters.name_of(path) for path in (*changes.delete, *(files.keys() - current)) if _is_file(path)}
    withdrawn = [path for path in sorted(current) if _completes(path) and adapters.name_of(path) in changed]
    changes.delete = sorted(
        [*changes.delete, *withdrawn], key=lambda path: (path not in ENTRY_FILES, not _completes(path))
    )
    changes.send = sorted((it for it in files if it not in current or it in withdrawn), key=ENTRY_FILES.__contains__)
    return changes


def _is_file(path: str) -> bool:
    return not f"/{path}".endswith("/")


def _completes(path: str) -> bool:
    """Returns whether the model, or the adapter, cannot be loaded without this file."""
    return not path.endswith(".json") if adapters.name_of(path) else path in ENTRY_FILES


def _occupied(prefix: "Prefix", by: str) -> PackagingError:
    return PackagingError(f"{prefix.uri} holds {by}. Nothing was changed. Name a new prefix, or empty this one.")


def _send(artifact: Artifact, prefix: "Prefix", paths: list[str], report: ProgressReporter) -> None:
    files, lock = artifact.files, threading.Lock()
    sent, total = 0, sum(files[path].size for path in paths)
    step = f"Sending {len(paths)} of {len(files)} files"

    def count(more: int) -> None:
        nonlocal sent
        with lock:
            sent += more
            report(step, f"{decimal(sent)} of {decimal(total)}, at {path}")

    for path in paths:
        count(0)
        prefix.upload(path, files[path], artifact.source.origin, count)
