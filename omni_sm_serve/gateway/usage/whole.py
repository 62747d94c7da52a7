"""Measures a whole reply of the engine: the images, video, audio and tokens in it."""

import contextlib
import io
import wave
import zipfile
from collections import Counter
from collections.abc import Mapping

from PIL import Image

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.usage.counts import tokens_in
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.results import results_in

_TOKEN_HEADERS = {b"x-vllm-omni-input-tokens": "input_tokens", b"x-vllm-omni-output-tokens": "output_tokens"}


def tokens_in_headers(headers: Mapping[bytes, bytes]) -> dict[str, int]:
    return {name: int(headers[header]) for header, name in _TOKEN_HEADERS.items() if header in headers}


def measure(content_type: str, body: bytes, sample_rate: int | None = None) -> Mapping[str, float]:
    """Returns the counts. A file that cannot be read counts for nothing, and is still the caller's."""
    if content_type.startswith("application/json"):
        return _of_json(body, sample_rate)
    if content_type.startswith("audio/pcm"):
        return {"audio_seconds": len(body) / 2 / sample_rate} if sample_rate else {}
    with contextlib.suppress(OSError, EOFError, wave.Error, zipfile.BadZipFile, Image.DecompressionBombError):
        if content_type == "application/zip":  # several images, with response_format "file"
            with zipfile.ZipFile(io.BytesIO(body)) as archive:
                return sum((Counter(measure("image/*", archive.read(name))) for name in archive.namelist()), Counter())
        if content_type.startswith("image/"):
            width, height = Image.open(io.BytesIO(body)).size
            return {"images": 1, "pixels": width * height}
        if content_type == "audio/wav":
            with wave.open(io.BytesIO(body)) as file:
                return {"audio_seconds": file.getnframes() / file.getframerate()}
        if content_type.startswith(("audio/", "video/")):
            return _of_container(body)
    return {}


def _of_json(body: bytes, sample_rate: int | None) -> Mapping[str, float]:
    counts: Counter[str] = Counter()
    with contextlib.suppress(BadRequestError):
        reply = jsoncodec.decode(body)
        counts.update(tokens_in(reply.get("usage")) if isinstance(reply, dict) else {})
        for slot in results_in(reply):
            if not slot.is_text:
                counts.update(measure(*slot.read(), sample_rate))
    return counts


def _of_container(body: bytes) -> dict[str, float]:
    import av  # FFmpeg takes 0.1 s and 25 MB to load

    with contextlib.suppress(av.FFmpegError), av.open(io.BytesIO(body), "r") as container:
        counts = {"audio_seconds": (container.duration or 0) / av.time_base} if container.streams.audio else {}
        for video in container.streams.video[:1]:
            size = video.codec_context.width * video.codec_context.height
            counts |= {"frames": video.frames, "pixels": video.frames * size}
        return counts
    return {}
