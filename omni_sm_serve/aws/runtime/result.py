"""Defines the parsed result of a call, and saves its media."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omni_sm_serve.protocol.media import suffix_for


@dataclass(frozen=True)
class Media:
    """Holds the bytes of one playable file."""

    content_type: str
    data: bytes = field(repr=False)

    @property
    def suffix(self) -> str:
        return suffix_for(self.content_type)


@dataclass(frozen=True)
class Result:
    """Holds a parsed reply. The same request gives the same media and text in every mode."""

    media: tuple[Media, ...] = ()
    # This is the text that a chat or completion model wrote.
    text: str = ""
    # This holds the JSON reply, or each JSON event of a stream. Inline media is replaced by "<media>".
    documents: tuple[Any, ...] = ()
    # Each message says why one item of a batch failed. The other items are in `media`.
    failures: tuple[str, ...] = ()
    # The server ignored these fields of the request. An asynchronous call learns them only from a JSON reply.
    ignored: tuple[str, ...] = ()
    # The request's own `max_new_tokens` has cut the speech. An asynchronous call learns that only from JSON or events.
    truncated: bool = False
    # These are the id in the server's log, what the request has used, and the version of an adapter from
    # OMNI_SM_ADAPTERS. An asynchronous call and a socket do not learn them, and a stream not all of its usage.
    request_id: str | None = field(default=None, compare=False)
    usage: Mapping[str, float] = field(default_factory=dict, compare=False)
    adapter_version: str | None = field(default=None, compare=False)

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes the media and returns the files. A missing suffix is added; several files get -0, -1 and so on."""
        path = Path(path)
        files = []
        for index, item in enumerate(self.media):
            number = f"-{index}" if len(self.media) > 1 else ""
            files.append(path.with_name(f"{path.stem}{number}{path.suffix or item.suffix}"))
            files[-1].write_bytes(item.data)
        return files
