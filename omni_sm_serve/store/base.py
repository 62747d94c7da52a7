"""What a store does. Each write names the version that it replaces, so that one which arrives late changes nothing."""

from typing import NamedTuple, Protocol

from omni_sm_serve.errors import OmniError


class ChangedError(OmniError):
    def __init__(self) -> None:
        super().__init__("An object changed while it was being written.")


class Item(NamedTuple):
    data: bytes
    version: str


class StoredKey(NamedTuple):
    key: str
    # By `time.time`.
    modified: float


class Store(Protocol):
    """A key is FOLDER/NAME. Any method may raise StoreError."""

    location: str

    def create(self) -> None: ...

    def read(self, key: str, first: int | None = None) -> Item | None:
        """The object, or only its first so many bytes."""

    def write(self, key: str, data: bytes, replacing: str | None) -> str:
        """Returns the new version. Raises ChangedError unless the object is at that version, or absent for None."""

    def delete(self, key: str, version: str | None = None) -> None:
        """Raises ChangedError if a version is given, and the object is at another."""

    def entries(self, folder: str, after: str = "", limit: int | None = None) -> list[StoredKey]:
        """In the order of their keys. Fewer than `limit` means that no more follow."""
