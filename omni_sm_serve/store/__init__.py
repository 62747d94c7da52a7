"""Opens and verifies the store that instances share, at OMNI_SM_STORE. Every call blocks."""

import secrets

from omni_sm_serve import s3
from omni_sm_serve.errors import SettingsError, StoreError
from omni_sm_serve.store.base import ChangedError, Store
from omni_sm_serve.store.bucket import Bucket
from omni_sm_serve.store.directory import Directory


def open_store(location: str) -> Store:
    return Bucket(location) if location.startswith(s3.SCHEME) else Directory(location)


def check(store: Store) -> None:
    """Raises SettingsError unless the store supports every operation that the server needs."""
    try:
        store.create()
        try:
            is_conditional = _probe(store)
        except ChangedError:  # a write took effect, its answer was lost, and it was sent again
            is_conditional = _probe(store)
    except (StoreError, ChangedError) as error:
        raise SettingsError(f"OMNI_SM_STORE={store.location} cannot be used. {error}") from None
    if not is_conditional:
        raise SettingsError(f"OMNI_SM_STORE={store.location} cannot be used. It ignores conditional writes.")


def _probe(store: Store) -> bool:
    """Writes, reads, lists and deletes a test object. Returns whether the store enforces conditional writes."""
    key = f"checks/{secrets.token_hex(8)}"
    version = store.write(key, b"first", None)
    try:
        store.read(key)
        store.entries("checks/", limit=1)
        store.write(key, b"second", version)
        return not _can_overwrite(store, key)
    finally:
        store.delete(key)


def _can_overwrite(store: Store, key: str) -> bool:
    try:
        store.write(key, b"third", None)
    except ChangedError:
        return False
    return True
