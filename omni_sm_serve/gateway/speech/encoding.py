"""Joins pieces of 16-bit PCM without clicks, and encodes them as they come, with FFmpeg."""

import array
import fractions
from dataclasses import dataclass
from typing import IO, Any, cast

import av
import av.filter

from omni_sm_serve.protocol.speech_formats import SpeechFormat

_FADE_SECONDS = 0.005
# Ogg would hold a second of sound back for each page, and FLAC begin with 8 KB of padding.
_OPTIONS = {"ogg": {"page_duration": "40000"}, "flac": {"metadata_header_padding": "0"}}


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


class Encoder:
    """Writes PCM to a file in one format, rate and speed. A file that cannot seek gets headers without lengths."""

    def __init__(self, file: IO[bytes] | Any, sound: Sound, form: SpeechFormat, made: Sound, speed: float) -> None:
        self._sound = sound
        self._samples = 0
        options = {"flush_packets": "1", "fflags": "+bitexact"} | _OPTIONS.get(form.container, {})
        self._container = av.open(file, "w", form.container, container_options=options)
        coding = {"b": str(min(form.bits_per_second, 4 * made.rate))} if form.bits_per_second else {}
        stream = self._container.add_stream(form.codec, made.rate, coding, layout=made.layout)
        self._stream = cast(av.AudioStream, stream)
        self._graph = av.filter.Graph()
        source = self._graph.add_abuffer(
            format="s16", sample_rate=sound.rate, layout=sound.layout, time_base=fractions.Fraction(1, sound.rate)
        )
        # One atempo slows down to a half at most.
        factors = [] if speed == 1 else [speed] if speed >= 0.5 else [speed**0.5] * 2
        tempos = [self._graph.add("atempo", str(factor)) for factor in factors]
        self._graph.link_nodes(source, *tempos, self._graph.add("abuffersink")).configure()

    def write(self, pcm: bytes) -> None:
        if samples := len(pcm) // (2 * self._sound.channels):
            frame = av.AudioFrame("s16", self._sound.layout, samples)
            frame.planes[0].update(pcm)
            frame.sample_rate, frame.pts = self._sound.rate, self._samples
            self._samples += samples
            self._encode(frame)

    def close(self) -> None:
        self._encode(None)
        self._container.mux(self._stream.encode(None))
        self._container.close()

    def _encode(self, frame: av.AudioFrame | None) -> None:
        self._graph.push(frame)
        while True:
            try:
                self._container.mux(self._stream.encode(cast(av.AudioFrame, self._graph.pull())))
            except (BlockingIOError, EOFError):
                return
