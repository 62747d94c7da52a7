"""Encodes 16-bit PCM as it comes, with FFmpeg."""

import fractions
from typing import IO, Any, cast

import av
import av.filter

from omni_sm_serve.gateway.speech.pcm import Sound
from omni_sm_serve.protocol.speech_formats import SpeechFormat

# Ogg would hold a second of sound back for each page, and FLAC begin with 8 KB of padding.
_OPTIONS = {"ogg": {"page_duration": "40000"}, "flac": {"metadata_header_padding": "0"}}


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
