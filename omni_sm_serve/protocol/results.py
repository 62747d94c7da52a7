"""Finds the results in a JSON reply of the engine: its images, its audio and the text that a model wrote."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omni_sm_serve.protocol import media
from omni_sm_serve.protocol.values import Blob, Fields, as_text

TEXT = "text/plain"

_TEXT_KEYS = frozenset({"content", "text", "reasoning", "reasoning_content", "thinking", "transcript", "arguments"})


@dataclass(frozen=True)
class ResultSlot:
    """Points to one result in a reply, so that it can be read and replaced."""

    holder: Fields
    key: str

    @property
    def is_text(self) -> bool:
        return self.key in _TEXT_KEYS

    def read(self) -> tuple[str, bytes]:
        """Returns its content type and its bytes."""
        if self.is_text:
            return TEXT, as_text(self.holder[self.key]).encode()
        data = media.to_upload(self.key, self.holder[self.key]).read()
        return media.sniff_type(data) or ("audio/pcm" if self.key == "data" else media.UNKNOWN_TYPE), data

    def replace(self, content_type: str, data: bytes) -> None:
        if self.is_text:
            self.holder[self.key] = data.decode()
        else:
            self.holder[self.key] = media.to_data_url(data, content_type if self.key == "url" else None)


def results_in(value: Any, outer: str = "") -> Iterator[ResultSlot]:
    """Yields each result at any depth, so that one walk serves images, chat, completions and their batches."""
    if isinstance(value, list):
        for item in value:
            yield from results_in(item, outer)
    for key, inner in value.items() if isinstance(value, dict) else ():
        if not isinstance(inner, str | Blob):
            yield from results_in(inner, key)
        elif inner and (key in _TEXT_KEYS or _holds_media(outer, key, inner)):
            yield ResultSlot(value, key)


def drop_tokens(value: Any) -> None:
    """Empties the members that spell a model's text out token by token, at any depth."""
    if isinstance(value, dict):
        value.update(dict.fromkeys(value.keys() & {"logprobs", "token_ids"}))
        drop_tokens(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            drop_tokens(item)


def _holds_media(outer: str, key: str, value: str | Blob) -> bool:
    if key == "url":
        return media.head_of(value).startswith("data:")
    return key == "b64_json" or (outer, key) == ("audio", "data")
