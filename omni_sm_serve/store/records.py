"""Defines the stored formats. Each object is a line of JSON that states its format, followed by any payload.

What a release has stored must open in every later one. tests/releases/store holds a sample of each.
"""

import hashlib
import unicodedata
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from omni_sm_serve.errors import StoreError

FORMAT = 1
VOICES, JOBS, VIDEOS, COMPILED, INSTANCES = "voices/", "jobs/", "videos/", "compiled/", "instances/"
LINKS = "links/"
_OF_TENANTS = (VOICES, JOBS, VIDEOS, LINKS)


class Record(msgspec.Struct, kw_only=True):
    """Defines the JSON line that starts every stored object."""

    format: int = FORMAT


R = TypeVar("R", bound=Record)


class Voice(Record, kw_only=True):
    """Describes an uploaded voice. The payload is its audio sample, or the JSON text of an embedding."""

    # Each upload gets a new revision.
    revision: str
    name: str
    consent: str
    created_at: int
    mime_type: str
    file_size: int
    ref_text: str | None = None
    speaker_description: str | None = None
    embedding_dim: int | None = None
    # A deleted record is a tombstone. It holds the key for a while, so that a timed-out upload cannot create it.
    deleted: bool = False


class Job(Record, kw_only=True):
    """Describes a video job. It has no payload: its video is a plain MP4 under VIDEOS."""

    # Without `instance`, the job is lost if this time is long past. With it, this lies in the far future, so that an
    # earlier release that shares the store during an update does not take a waiting job for lost.
    updated_at: float = 1e11
    # This is the instance whose heartbeat covers the job, and when that wrote this record.
    instance: str | None = None
    saved_at: float | None = None
    # This is the job object that callers get.
    video: dict[str, Any]


class Heartbeat(Record, kw_only=True):
    """Shows that an instance is alive, and which jobs it has."""

    updated_at: float
    jobs: frozenset[str]


class Archive(Record, kw_only=True):
    """Describes a compile cache. The payload is the cache, as .tar.gz."""

    sha256: str


class UnreadableError(StoreError):
    """A stored object is damaged, or has the format of a later release."""


def pack(record: Record, rest: bytes = b"") -> bytes:
    return b"\n".join([msgspec.json.encode(record), rest])


def unpack(key: str, data: bytes, kind: type[R]) -> tuple[R, bytes]:
    line, _, rest = data.partition(b"\n")
    try:
        if (found := msgspec.json.decode(line, type=Record).format) > FORMAT:
            raise UnreadableError(f"The store's {key} has format {found}, from a later release than this one.")
        return msgspec.json.decode(line, type=kind), rest
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise damaged(key) from None


def damaged(key: str) -> UnreadableError:
    return UnreadableError(f"The store's {key} is damaged. Delete or replace it.")


def tenants_folder(folder: str) -> str:
    """Returns the folder in which each tenant has its own part of this one."""
    return f"tenant-{folder}"


def of_tenant(key: str, tenant: str | None) -> str:
    """Returns where a tenant keeps a key or a folder. A release that knows no tenants never looks there."""
    folder, slash, name = key.partition("/")
    return f"{tenants_folder(folder)}/{tenant}/{name}" if tenant and folder + slash in _OF_TENANTS else key


def voice_key(name: str, tenant: str | None = None) -> str:
    """Returns a voice's key. Keys sort by name, and are short and plain enough for any file system."""
    plain = unicodedata.normalize("NFC", name.strip().lower()).encode(errors="replace")
    return of_tenant(f"{VOICES}{quote(plain, safe='')[:150]}!{hashlib.sha256(plain).hexdigest()[:24]}", tenant)


def job_key(job_id: str) -> str:
    return f"{JOBS}{job_id}.json"


def heartbeat_key(instance: str) -> str:
    return f"{INSTANCES}{instance}"


def video_key(job_id: str) -> str:
    return f"{VIDEOS}{job_id}.mp4"
