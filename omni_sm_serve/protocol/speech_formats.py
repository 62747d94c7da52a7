"""Defines the formats of speech, under their names in `response_format`."""

from dataclasses import dataclass

_MPEG_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_ANY_RATE = range(4000, 192_001)


@dataclass(frozen=True)
class SpeechFormat:
    content_type: str
    # FFmpeg's names for it.
    container: str
    codec: str
    rates: range | tuple[int, ...] = _ANY_RATE
    # Set where the rate does not follow the model's.
    usual_rate: int | None = None
    bits_per_second: int | None = None
    # Raw samples have no header, so their content type states the rate.
    is_raw: bool = False
    is_mono: bool = False
    # Whether every engine can make it as a whole reply, and as a stream.
    engine_makes: bool = True
    engine_streams: bool = False

    def rate_for(self, own: int) -> int:
        """Returns the rate to use if the caller names none: the model's own, or the next one that the format has."""
        return self.usual_rate or next((rate for rate in self.rates if rate >= own), self.rates[-1])


SPEECH_FORMATS = {
    "wav": SpeechFormat("audio/wav", "wav", "pcm_s16le", engine_streams=True),
    "pcm": SpeechFormat("audio/pcm", "s16le", "pcm_s16le", is_raw=True, engine_streams=True),
    "flac": SpeechFormat("audio/flac", "flac", "flac"),
    "mp3": SpeechFormat("audio/mpeg", "mp3", "libmp3lame", _MPEG_RATES, bits_per_second=96_000),
    "opus": SpeechFormat("audio/ogg", "ogg", "libopus", (8000, 12000, 16000, 24000, 48000), bits_per_second=48_000),
    "aac": SpeechFormat("audio/aac", "adts", "aac", _MPEG_RATES, bits_per_second=96_000, engine_makes=False),
    **{
        name: SpeechFormat(kind, law, f"pcm_{law}", usual_rate=8000, is_raw=True, is_mono=True, engine_makes=False)
        for name, kind, law in (("ulaw", "audio/pcmu", "mulaw"), ("alaw", "audio/pcma", "alaw"))
    },
}
