"""What instances share, at OMNI_SM_STORE. Every call blocks."""

import secrets

from omni_sm_serve import s3
from omni_sm_serve.errors import SettingsError, StoreError
from omni_sm_serve.store.base import ChangedError, Store
from omni_sm_serve.store.bucket import Bucket
from omni_sm_serve.store.directory import Directory


def open_store(location: str) -> Store:
    return Bucket(location) if location.startswith(s3.SCHEME) else Directory(location)


def check(store: Store) -> None:
    """Tries all that the server will ask of it."""
    key = f"checks/{secrets.token_hex(8)}"
    try:
        store.create()
        version = store.write(key, b"first", None)
        try:
            store.read(key)
            store.entries("checks/", limit=1)
            version = store.write(key, b"second", version)
            ignores_conditions = _can_overwrite(store, key)
        finally:
            store.delete(key)
    except (StoreError, ChangedError) as error:
        raise SettingsError(f"OMNI_SM_STORE={store.location} cannot be used. {error}") from None
    if ignores_conditions:
        raise SettingsError(f"OMNI_SM_STORE={store.location} cannot be used. It ignores conditional writes.")


def _can_overwrite(store: Store, key: str) -> bool:
    try:
        store.write(key, b"third", None)
    except ChangedError:
        return False
    return True
