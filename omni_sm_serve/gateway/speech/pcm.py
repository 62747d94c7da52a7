"""Describes 16-bit PCM, and joins pieces of it without clicks."""

import array
from dataclasses import dataclass

_FADE_SECONDS = 0.005


@dataclass(frozen=True)
class Sound:
    """Describes 16-bit PCM."""

    rate: int
    channels: int

    @property
    def layout(self) -> str:
        return "mono" if self.channels == 1 else "stereo"


class Joiner:
    """Fades each piece out and the next one in, as a jump between their samples would be heard as a click."""

    def __init__(self, sound: Sound) -> None:
        self._channels = sound.channels
        self._fade_bytes = 2 * sound.channels * round(sound.rate * _FADE_SECONDS)
        # The end of what has come so far, which waits in case the piece ends with it.
        self._tail = b""
        self._is_new_piece = False

    def add(self, pcm: bytes) -> bytes:
        if self._is_new_piece and pcm:
            pcm, self._is_new_piece = self._faded(pcm[: self._fade_bytes], 1) + pcm[self._fade_bytes :], False
        pcm = self._tail + pcm
        self._tail = pcm[-self._fade_bytes :]
        return pcm[: -self._fade_bytes]

    def next_piece(self) -> bytes:
        tail, self._tail, self._is_new_piece = self._tail, b"", True
        return self._faded(tail, -1)

    def finish(self) -> bytes:
        return self._tail

    def _faded(self, pcm: bytes, direction: int) -> bytes:
        samples = array.array("h", pcm)[::direction]
        gains = (index // self._channels * self._channels / len(samples) for index in range(len(samples)))
        return array.array("h", [round(a * b) for a, b in zip(samples, gains, strict=True)])[::direction].tobytes()
