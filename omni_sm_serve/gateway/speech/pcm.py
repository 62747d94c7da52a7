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
    """Fades from the last sample of a piece into the next piece, as a jump would be heard as a click."""

    def __init__(self) -> None:
        self._channels = 1
        self._last = array.array("h")
        # The samples of the piece that are still to be faded in.
        self._fade = 0

    def begin_piece(self, sound: Sound) -> None:
        self._channels = sound.channels
        self._fade = sound.channels * round(sound.rate * _FADE_SECONDS) if len(self._last) == sound.channels else 0

    def add(self, pcm: bytes) -> bytes:
        channels = self._channels
        if start := array.array("h", pcm[: 2 * self._fade]):
            for index, sample in enumerate(start):
                last = self._last[index % channels]
                start[index] = last + (sample - last) * (index // channels) * channels // len(start)
            pcm, self._fade = start.tobytes() + pcm[2 * len(start) :], 0
        self._last = array.array("h", pcm[-2 * channels :]) or self._last
        return pcm
