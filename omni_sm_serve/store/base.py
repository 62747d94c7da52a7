"""Defines a store's interface. Each write names the version that it replaces, so a late write changes nothing."""

from typing import NamedTuple, Protocol

from omni_sm_serve.errors import OmniError


class ChangedError(OmniError):
    """A conditional write or delete found another version than it expected."""

    def __init__(self) -> None:
        super().__init__("An object changed while it was being written.")


class Item(NamedTuple):
    """Holds an object's bytes, and the version that a conditional write or delete must name."""

    data: bytes
    version: str
    # This is the size of the whole object, of which `data` may be a part.
    size: int


class StoredKey(NamedTuple):
    key: str
    # This is in seconds since the epoch, as from `time.time`.
    modified: float
    size: int


class Store(Protocol):
    """Holds versioned objects under keys of the form FOLDER/NAME. Any method may raise StoreError."""

    location: str

    def create(self) -> None: ...

    def read(self, key: str, most: int | None = None, start: int = 0) -> Item | None:
        """Returns the object, or None if it is absent. With `most`, it reads only that many bytes from `start`."""

    def write(self, key: str, data: bytes, replacing: str | None) -> str:
        """Writes the object and returns its new version.

        Raises ChangedError unless the object is at the version `replacing`, or is absent if that is None.
        """

    def delete(self, key: str, version: str | None = None) -> None:
        """Deletes the object. Raises ChangedError if a version is given, and the object is at another."""

    def entries(self, folder: str, after: str = "", limit: int | None = None) -> list[StoredKey]:
        """Lists a folder's keys in order, at any depth. Fewer than `limit` means that no more follow."""
