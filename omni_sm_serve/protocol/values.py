"""Defines `Fields`, to which JSON and forms both parse, and the values that it holds besides JSON's own types."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omni_sm_serve.protocol.limits import KIB

Fields = dict[str, Any]
Chunk = bytes | memoryview

# Large values are worked on in slices, so that no single call holds the GIL for long.
SLICE = 256 * KIB


class Blob:
    """Points to a large JSON string of base64, with or without a data URL's prefix, where it lies in the body."""

    def __init__(self, text: memoryview) -> None:  # not a dataclass, which the JSON encoder would write by itself
        self.text = text

    def __len__(self) -> int:
        return len(self.text)

    def pieces(self) -> Iterator[bytes]:
        """Yields the string's unescaped value in slices. JSON writers escape only its slashes and line breaks."""
        carry = b""
        for piece in slices(self.text):
            if carry or b"\\" in piece:
                piece = (carry + piece).replace(b"\\/", b"/").replace(b"\\n", b"\n").replace(b"\\r", b"\r")
            carry = b"\\" if piece.endswith(b"\\") else b""
            yield piece.removesuffix(carry)
        yield carry


@dataclass(frozen=True, eq=False)
class Upload:
    """Holds a file part of a form."""

    filename: str
    content_type: str | None
    chunks: list[Chunk]

    def read(self) -> bytes:
        return b"".join(self.chunks)


class Repeated(list[Any]):
    """Holds the values of a form field that came, or must go, as several parts."""


def as_text(value: str | Blob) -> str:
    """Returns a string's text, which is a Blob if it is long and looks like base64."""
    return b"".join(value.pieces()).decode() if isinstance(value, Blob) else value


def each(value: Any) -> list[Any]:
    """Returns a field's values as a list, whether it has none, one or several."""
    return value if isinstance(value, list) else [] if value is None else [value]


def slices(data: Chunk) -> Iterator[bytes]:
    return (bytes(data[start : start + SLICE]) for start in range(0, len(data), SLICE))
