"""Verifies that audio and video decode, and converts a voice sample to a format that the engine can store."""

import array
import contextlib
import io
import itertools
import statistics
import wave
from collections.abc import Iterator
from typing import Literal

import av

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.media import sniff_type

# The engine reads a voice sample with libsndfile.
_STORABLE = ("audio/wav", "audio/flac", "audio/mpeg")
_QUIETEST = 16  # from peak to peak in 16 bits, which is 72 dB below full scale
# FFmpeg also knows playlists, which would make it open other files and URLs.
_CONTAINERS = "wav,w64,flac,ogg,mp3,aac,mov,matroska,avi,aiff,caf,amr,asf,au,mpegts,mpeg,flv,gif"


def check(data: bytes, name: str, kind: Literal["audio", "video"]) -> None:
    """Raises unless the first frame of audio or video decodes."""
    with _opened(data, name, kind) as container:
        next(container.decode(getattr(container.streams, kind)[0]))


def length_of(data: bytes, name: str, most: int) -> tuple[int, int]:
    """Returns a video's frames, counted up to `most`, and its whole frames a second."""
    with _opened(data, name, "video") as container:
        stream = container.streams.video[0]
        packets = (packet for packet in container.demux(stream) if packet.size)
        ticks = [packet.duration or 0 for packet in itertools.islice(packets, most)]
        rate = float(stream.guessed_rate or 24)
        if container.format.name == "gif" and stream.time_base and (usual := statistics.median_low(ticks)):
            rate = 1 / float(usual * stream.time_base)  # FFmpeg's guess can be a multiple of it
        return len(ticks), max(1, round(rate))


def check_has_sound(data: bytes, name: str) -> None:
    """Raises if a clip to clone is silent, as from a muted microphone. The model would make up a voice."""
    with _opened(data, name, "audio") as container:
        resampler, seconds = av.AudioResampler("s16"), 0.0
        for frame in container.decode(container.streams.audio[0]):
            for piece in resampler.resample(frame):
                samples = array.array("h", bytes(piece.planes[0]))[: piece.samples * len(piece.layout.channels)]
                if max(samples) - min(samples) > _QUIETEST:
                    return
            if (seconds := seconds + frame.samples / frame.sample_rate) > limits.VOICE_SECONDS[1]:
                break
    raise BadRequestError(f"{name} has no sound in it. Check the microphone, and record it again.", param=name)


def storable_voice(data: bytes, name: str) -> bytes | None:
    """Validates a voice sample, and returns it as a WAV, or None if it needs no change.

    The engine deletes a voice before it validates the replacement, so a bad sample must be refused here.
    """
    shortest, longest = limits.VOICE_SECONDS
    with _opened(data, name, "audio") as container:
        frames = container.decode(container.streams.audio[0])
        first = next(frames)
        rate, channels = first.sample_rate, min(2, len(first.layout.channels))
        resampler = av.AudioResampler("s16", "mono" if channels == 1 else "stereo", rate)
        pcm = bytearray()
        for frame in itertools.chain([first], frames):
            for piece in resampler.resample(frame):
                pcm += bytes(piece.planes[0])[: 2 * channels * piece.samples]
            if len(pcm) > min(2 * channels * rate * longest, 10 * limits.VOICE_BYTES):
                raise BadRequestError(
                    f"{name} is too long. A voice sample must last {shortest} to {longest} s.", param=name
                )
        seconds = len(pcm) / (2 * channels * rate)
    if seconds < shortest:
        raise BadRequestError(
            f"{name} is too short: {seconds:.1f} s. A voice sample must last {shortest} to {longest} s.", param=name
        )
    if sniff_type(data) in _STORABLE and len(data) <= limits.VOICE_BYTES:
        return None
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(pcm)
    return buffer.getvalue()


@contextlib.contextmanager
def _opened(data: bytes, name: str, kind: str) -> Iterator[av.container.InputContainer]:
    try:
        options = {"format_whitelist": _CONTAINERS}
        with av.open(io.BytesIO(data), "r", container_options=options) as container:
            yield container
    except (av.FFmpegError, ArithmeticError, IndexError, StopIteration, ValueError):
        found = sniff_type(data) or "unknown"
        raise BadRequestError(f"{name} holds no {kind} that can be decoded. Its type is {found}.", param=name) from None
