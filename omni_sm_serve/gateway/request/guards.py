"""Restricts the paths and hosts that a caller can make the engine read, and the length of prompts.

JSON, forms and socket messages all parse to the same fields, so one walk checks them all.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from omni_sm_serve.errors import ForbiddenError, TooLargeError, quoted
from omni_sm_serve.protocol import limits, media
from omni_sm_serve.protocol.fields import Kind, kind_of
from omni_sm_serve.protocol.values import Blob, Fields, each
from omni_sm_serve.settings import PATH_MAX, Settings, inside

# These hold schemas and labels, and are not searched. A tool may have an argument called file_path,
# and the engine never opens it.
_SCHEMAS = frozenset({"tools", "schema"})  # at any depth
_NOT_READ = _SCHEMAS | frozenset({"functions", "tool_choice", "response_format", "structured_outputs", "metadata"})
_CONVERSATION = frozenset({"messages", "input"})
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
    """Lists the values of a request that name a local file or an object in S3."""

    # Each slot comes with the resolved path that must replace its value.
    local: list[tuple[Slot, str]]
    in_s3: list[Slot]


class Guards:
    """Checks every path and URL in a request against the allowed directories and domains."""

    def __init__(self, settings: Settings) -> None:
        media_root = [settings.local_media_path.resolve()] if settings.local_media_path else []
        self._roots = (*settings.model_dirs, *media_root)
        self._closed = (Path(settings.store),) if settings.store else ()
        self._domains = frozenset(domain.lower() for domain in settings.media_domains)

    def check(self, fields: Fields) -> Sources:
        """Returns the local files and S3 objects that the fields name. Raises for a forbidden path or host."""
        found = Sources([], [])
        for kind, slot in _slots(fields):
            value = slot.value
            head = media.head_of(value).lstrip().lower()
            if _is_always_local(kind, value):
                found.local.append((slot, self._local(value, slot.name)))
            elif head.startswith("data:"):
                continue
            elif head.startswith("s3://"):
                found.in_s3.append(slot)
            elif head.startswith(("http://", "https://")):
                self.check_host(value, slot.name)
            elif head.startswith("file:"):
                path = self._local(unquote(_FILE_URL_START.sub("", value)), slot.name)
                found.local.append((slot, Path(path).as_uri()))
            elif kind is Kind.PATH or _could_be_path(value):
                found.local.append((slot, self._local(value, slot.name)))
        return found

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


def _could_be_path(value: str | Blob) -> bool:
    """Returns whether a media string might name a file. Bare base64 and plain words pass.

    Some pipelines open any media string that is not a URL.
    """
    if isinstance(value, Blob):
        return False
    if not _BASE64_OR_WORD.fullmatch(value[:PATH_MAX]):
        return True
    if len(value) > PATH_MAX:
        return False
    if value.startswith("/") and len(value) < 256 and not _BASE64.fullmatch(value):
        return True
    return bool(value.strip("/")) and os.path.lexists(value)  # silence in mu-law is nothing but slashes


def _slots(fields: Fields) -> Iterator[tuple[Kind, Slot]]:
    for key, value in fields.items():
        if key not in _NOT_READ and (isinstance(value, (dict, list)) or kind_of(key) not in (None, Kind.PROMPT)):
            yield from _walk(fields, key, key, None, key in _CONVERSATION)


def _walk(holder: Any, index: Any, name: str, outer: Kind | None, in_chat: bool) -> Iterator[tuple[Kind, Slot]]:
    value = holder[index]
    kind = outer or kind_of(name)
    if isinstance(value, dict):
        # Everything below a path key is a path, as in {"audio_path": {"person1": ...}}.
        inherited = kind if kind in (Kind.MODEL, Kind.PATH) and not in_chat else None
        for key in value:
            unread = key in _SCHEMAS or (in_chat and key in ("input", "tool_calls"))  # a tool call's arguments
            if inherited or not unread:
                yield from _walk(value, key, key, inherited, in_chat)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            if kind or isinstance(item, (dict, list)):
                yield from _walk(value, position, name, outer, in_chat)
    elif kind and kind is not Kind.PROMPT and isinstance(value, (str, Blob)) and value:
        yield kind, Slot(holder, index, name)


def check_prompt_length(fields: Fields) -> None:
    """Raises if a prompt is too long. A diffusion model tokenises all of it, holding the GPU, before it cuts it."""
    for name, value in fields.items():
        if name in _CONVERSATION or kind_of(name) is Kind.PROMPT:
            if (length := _text_length(value)) > limits.PROMPT_CHARS:
                raise TooLargeError(
                    f"{quoted(name)} has {length:,} characters; the limit is {limits.PROMPT_CHARS:,}.", param=name
                )
        elif isinstance(value, (dict, list)):
            for item in each(value):
                if isinstance(item, dict):
                    check_prompt_length(item)


def _text_length(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_text_length, value))
    if isinstance(value, dict):
        return sum(_text_length(value.get(key)) for key in ("content", "text", "prompt"))
    return len(value) if isinstance(value, (str, Blob)) else 0
