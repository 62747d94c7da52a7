"""Restricts the paths and hosts that a caller can make the engine read.

JSON, forms and socket messages all parse to the same fields, so one walk checks them all.
"""

import os
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from omni_sm_serve.errors import ForbiddenError, quoted
from omni_sm_serve.protocol import media
from omni_sm_serve.protocol.fields import Kind, kind_of
from omni_sm_serve.protocol.values import Blob, Fields
from omni_sm_serve.settings import PATH_MAX, Settings, inside

# These hold schemas and labels, and are not searched. A tool may have an argument called file_path,
# and the engine never opens it.
_SCHEMAS = frozenset({"tools", "schema"})  # at any depth
_NOT_READ = _SCHEMAS | frozenset({"functions", "tool_choice", "response_format", "structured_outputs", "metadata"})
_CONVERSATION = frozenset({"messages", "input", "documents", "chat_template_kwargs"})
# In a conversation, the engine fetches only these. Any other link, such as a citation's, is text.
_LINK_TO_MEDIA = re.compile(r"(image|audio|video|file)_url")
_BASE64_OR_WORD = re.compile(r"[A-Za-z0-9+/=_\s-]*|[^/:]*")
_BASE64 = re.compile(r"([A-Za-z0-9+/=]{4})+")
_FILE_URL_START = re.compile(r"^\s*file:(//(localhost)?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Slot:
    """Points to a value in the fields, so that it can be replaced."""

    holder: Any
    index: str | int
    name: str

    @property
    def value(self) -> Any:
        return self.holder[self.index]

    def replace(self, value: Any) -> None:
        self.holder[self.index] = value


@dataclass(slots=True)
class Sources:
    """Lists the values of a request that point at a file, rather than hold it."""

    # Each comes with whether it is certainly a path. Otherwise it is a word, which counts only if a file has that name.
    on_disk: list[tuple[Slot, bool]]
    in_s3: list[Slot]
    on_web: list[Slot]


class Guards:
    """Checks every path and URL in a request against the allowed directories and domains."""

    def __init__(self, settings: Settings) -> None:
        media_root = [settings.local_media_path.resolve()] if settings.local_media_path else []
        self._roots = (*settings.model_dirs, *media_root)
        self._closed = tuple(map(Path, settings.closed_places.values()))
        self._domains = frozenset(domain.lower() for domain in settings.media_domains)

    def check(self, fields: Fields, unread: Container[str] = ()) -> Sources:
        """Sorts the values that point at files, without touching the disk. Raises for a forbidden host.

        A URL in a field that nothing reads is not worth fetching. It is emptied, in case the engine reads it after all.
        """
        found = Sources([], [], [])
        for field, kind, slot in _slots(fields):
            value = slot.value
            head = media.head_of(value.lstrip() if isinstance(value, str) else value).lower()
            if _is_always_local(kind, value):
                found.on_disk.append((slot, True))
            elif head.startswith("data:"):
                continue
            elif head.startswith("s3://"):
                found.in_s3.append(slot)
            elif head.startswith(("http://", "https://")):
                self.check_host(value, slot.name)
                if field in unread:
                    slot.replace("")
                else:
                    slot.replace(value.strip())
                    found.on_web.append(slot)
            elif kind is Kind.PATH or _looks_like_path(value):
                found.on_disk.append((slot, True))
            elif isinstance(value, str) and len(value) <= PATH_MAX and value.strip("/"):
                found.on_disk.append((slot, False))  # but not silence in mu-law, which is all slashes
        return found

    def resolve_paths(self, candidates: list[tuple[Slot, bool]]) -> set[str]:
        """Replaces each path by the very one that was checked, and returns those. Raises for a forbidden one."""
        resolved = set()
        for slot, is_path in candidates:
            if isinstance(slot.value, str) and _FILE_URL_START.match(slot.value):
                slot.replace(Path(self._local(unquote(_FILE_URL_START.sub("", slot.value)), slot.name)).as_uri())
            elif is_path or os.path.lexists(slot.value):
                slot.replace(self._local(slot.value, slot.name))
            else:
                continue
            resolved.add(slot.value)
        return resolved

    def is_listed(self, host: str) -> bool:
        return host in self._domains

    def _local(self, value: str | Blob, name: str) -> str:
        """Returns the resolved path if it is allowed. The engine would take a relative or missing one for a hub id."""
        path = inside(value, self._roots) if isinstance(value, str) else None
        if path is None or not os.path.exists(path) or inside(str(path), self._closed):
            raise ForbiddenError(
                f"{quoted(name)} is read as a local path, and must name something that exists inside the model "
                "directory or SM_VLLM_ALLOWED_LOCAL_MEDIA_PATH. Send media as a data URL.",
                param=name,
            )
        return str(path)

    def check_host(self, url: str, name: str) -> None:
        if not self._domains:
            return
        try:
            # The engine fetches with several libraries. A URL passes only if it cannot be read in two ways.
            parts = urlsplit(url)
            host = parts.hostname if httpx.URL(url).host == parts.hostname and "\\" not in parts.netloc else None
        except (ValueError, httpx.InvalidURL):
            host = None
        if host not in self._domains:
            raise ForbiddenError(
                f"{quoted(name)} points at {quoted(host) if host else 'a host'}, which is not in "
                f"SM_VLLM_ALLOWED_MEDIA_DOMAINS ({', '.join(sorted(self._domains))}).",
                param=name,
            )


def _is_always_local(kind: Kind, value: str | Blob) -> bool:
    if kind is Kind.MODEL:
        return True
    # "https://host/../../etc" looks like a URL, but opened as a path it resolves to a local file.
    return kind is Kind.PATH and isinstance(value, str) and "/../" in value


def _looks_like_path(value: str | Blob) -> bool:
    """Returns whether a media string is neither bare base64 nor a word. Some pipelines open any that is not a URL."""
    if isinstance(value, Blob):
        return False
    if not _BASE64_OR_WORD.fullmatch(value[:PATH_MAX]):
        return True
    return value.startswith("/") and len(value) < 256 and not _BASE64.fullmatch(value)


def _slots(fields: Fields) -> Iterator[tuple[str, Kind, Slot]]:
    """Yields each string that may point at a file, with the top-level field that it is in."""
    for key, value in fields.items():
        if key not in _NOT_READ and (isinstance(value, (dict, list)) or kind_of(key) not in (None, Kind.PROMPT)):
            yield from ((key, kind, slot) for kind, slot in _walk(fields, key, key, None, key in _CONVERSATION))


def _links_to_media(outer: str, key: str) -> bool:
    if key == "url":
        return outer == "source" or kind_of(outer) is Kind.MEDIA
    return bool(_LINK_TO_MEDIA.search(key))


def _walk(holder: Any, index: Any, name: str, outer: Kind | None, in_chat: bool) -> Iterator[tuple[Kind, Slot]]:
    value = holder[index]
    kind = outer or kind_of(name)
    if isinstance(value, dict):
        # Everything below a path key is a path, as in {"audio_path": {"person1": ...}}.
        inherited = kind if kind in (Kind.MODEL, Kind.PATH) and not in_chat else None
        for key in value:
            unread = key in _SCHEMAS or (in_chat and key in ("input", "tool_calls"))  # a tool call's arguments
            is_text = in_chat and key.lower().endswith(("url", "uri")) and not _links_to_media(name, key)
            if inherited or not (unread or is_text):
                yield from _walk(value, key, key, inherited, in_chat)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            if kind or isinstance(item, (dict, list)):
                yield from _walk(value, position, name, outer, in_chat)
    elif kind and kind is not Kind.PROMPT and isinstance(value, (str, Blob)) and value:
        yield kind, Slot(holder, index, name)
