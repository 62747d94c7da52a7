"""Proof that bytes are media: every frame and sample is decoded, in memory."""

import io
from dataclasses import dataclass
from typing import Literal

import av
from PIL import Image

from omni_sm_serve.errors import OmniError
from omni_sm_serve.protocol.media import sniff_type

MediaKind = Literal["image", "audio", "video"]


@dataclass(frozen=True)
class Decoded:
    kind: MediaKind
    description: str
    seconds: float = 0  # of audio


def decode_media(data: bytes) -> Decoded:
    # FFmpeg would also open text, as a playlist or as subtitles.
    if (content_type := sniff_type(data)) is None:
        raise OmniError(f"The reply's media is in no known format: {len(data):,} bytes that begin {data[:40]!r}.")
    try:
        return _image(data) if content_type.startswith("image/") else _recording(data)
    except (av.FFmpegError, Image.DecompressionBombError, OSError, SyntaxError, ValueError) as error:
        raise OmniError(f"The reply's {content_type} does not decode: {error}") from None


def _image(data: bytes) -> Decoded:
    with Image.open(io.BytesIO(data)) as image:
        image.load()
        return Decoded("image", f"{image.width}x{image.height} {image.format}")


def _recording(data: bytes) -> Decoded:
    with av.open(io.BytesIO(data), "r") as container:
        if container.streams.video:
            video = container.streams.video[0]
            sizes = [f"{frame.width}x{frame.height}" for frame in container.decode(video)]
            if len(sizes) < max(1, video.frames):  # the header's count, or 0 where it has none
                raise ValueError(f"it ends after {len(sizes)} frames")
            return Decoded("video", f"{sizes[0]}, {len(sizes)} frames")
        if container.streams.audio:
            pieces = [(frame.samples, frame.sample_rate) for frame in container.decode(audio=0)]
            if seconds := sum(samples / rate for samples, rate in pieces):
                return Decoded("audio", f"{seconds:.2f} s at {pieces[0][1]} Hz", seconds)
    raise ValueError("it is empty")
