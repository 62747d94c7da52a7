"""Finds adapters by name under OMNI_SM_ADAPTERS: a tenant's own, and the common ones. Every call blocks.

No call lists more than a page, so that nothing costs more with thousands of adapters.
"""

import hashlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from omni_sm_serve import s3
from omni_sm_serve.adapters.files import CONFIG, PEFT_WEIGHTS
from omni_sm_serve.adapters.library_files import File, LibraryError, open_files
from omni_sm_serve.errors import SettingsError
from omni_sm_serve.protocol import limits

TENANTS = "tenants"

_SUFFIX = ".safetensors"
_OTHER_FILES = (CONFIG, *PEFT_WEIGHTS, "pytorch_lora_weights.bin")
_FILES_IN_FOLDER = 1000
_LONGEST_NAME_BYTES = 240


@dataclass(frozen=True)
class Version:
    """Describes the files that an adapter had at one moment."""

    # The key of its file, or of its folder with a slash.
    key: str
    origin: str
    files: tuple[File, ...]

    @property
    def id(self) -> str:
        """Returns the start of a lone object's ETag, which users can look up, and otherwise a hash of all tags."""
        if len(self.files) == 1 and self.origin.startswith(s3.SCHEME):
            return self.files[0].tag.strip('"')[:12]
        return hashlib.sha256(repr([(file.name, file.tag) for file in self.files]).encode()).hexdigest()[:12]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_settled(self) -> bool:
        """Says whether its files belong together. A folder is not written in one step, so it must have rested."""
        ages = (abs(time.time() - file.modified) for file in self.files)
        return not self.key.endswith("/") or all(age >= limits.ADAPTER_SETTLE_SECONDS for age in ages)


class Library:
    def __init__(self, location: str) -> None:
        self._location = location
        self._files = open_files(location)

    def check(self) -> None:
        """Raises SettingsError unless the place can be listed."""
        try:
            self._files.children("", "", 1)
        except LibraryError as error:
            raise SettingsError(f"OMNI_SM_ADAPTERS={self._location} cannot be used. {error}") from None

    def find(self, name: str, tenant: str | None, *, only_own: bool) -> Version | None:
        """Returns the tenant's adapter of this name or, unless `only_own` is set, the common one."""
        for folder in _folders_of(tenant, only_own=only_own) if _is_name(name) else ():
            if file := self._files.stat(f"{folder}{name}{_SUFFIX}"):
                return self._version(file.key, [file])
            listed = self._files.children(f"{folder}{name}/", "", _FILES_IN_FOLDER)
            files = [file for file in listed if _may_be_used(file.name)]
            if files or (listed and folder):  # a tenant's unusable upload must not give it the common adapter
                return self._version(f"{folder}{name}/", files)
        return None

    def page(self, tenant: str | None, after: str, size: int) -> tuple[list[str], str | None]:
        """Returns up to `size` of the names that the tenant can use, and the next page's `after`, if any."""
        entries = {
            file.key.removeprefix(folder)
            for folder in _folders_of(tenant, only_own=False)
            for file in self._files.children(folder, after and folder + after, size + 1)
        }
        page = sorted(entries)[:size]
        names = (
            it[:-1] if it.endswith("/") else it.removesuffix(_SUFFIX) for it in page if it.endswith(("/", _SUFFIX))
        )
        return list(filter(_is_name, dict.fromkeys(names))), page[-1] if len(entries) > size else None

    def copy(self, version: Version, folder: Path) -> Path:
        """Copies the files into the folder, and returns their path. Its name stays, as it may name an expert."""
        path = folder / Path(version.key).name
        parent = path if version.key.endswith("/") else folder
        try:
            parent.mkdir(parents=True)
            for file in version.files:
                self._files.copy(file, parent / file.name)
        except OSError as error:
            raise LibraryError(f"Could not copy {version.origin} to the disk: {error.strerror}.") from None
        return path

    def _version(self, key: str, files: list[File]) -> Version:
        return Version(key, os.path.join(self._location, key), tuple(files))


def _folders_of(tenant: str | None, *, only_own: bool) -> list[str]:
    own = [f"{TENANTS}/{tenant}/"] if tenant else []
    return own if only_own else [*own, ""]


def _is_name(name: str) -> bool:
    is_plain = name.isprintable() and set(name).isdisjoint("/\\") and not name.startswith((".", "__"))
    return is_plain and name != TENANTS and 0 < len(name.encode()) <= _LONGEST_NAME_BYTES


def _may_be_used(name: str) -> bool:
    """Returns whether a folder's file may belong to the adapter. A trainer also leaves its own state there."""
    return not name.startswith(".") and (name.lower().endswith(_SUFFIX) or name in _OTHER_FILES)
