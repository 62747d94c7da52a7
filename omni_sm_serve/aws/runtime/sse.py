"""Parses server-sent events from chunks that may be split at any byte."""

from collections.abc import Iterable, Iterator

from omni_sm_serve.errors import InvocationError


def event_data(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the data of each event, as soon as the event is complete."""
    data: list[bytes] = []
    for line in _lines(chunks):
        if line.startswith(b"data:"):
            data.append(line.removeprefix(b"data:").removeprefix(b" "))
        elif not line and data:
            yield b"\n".join(data)
            data = []
    if data:
        raise InvocationError("The stream ended in the middle of an event.")


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    begun: list[bytes] = []
    for chunk in chunks:
        *ended, rest = chunk.split(b"\n")
        for end in ended:
            yield b"".join([*begun, end]).removesuffix(b"\r")
            begun = []
        begun.append(rest)
    if any(begun):
        raise InvocationError("The stream ended in the middle of an event.")
