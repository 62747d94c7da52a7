import base64
import io
import wave

import av
import numpy as np
from PIL import Image


def png(width=64, height=64, seed=0):
    """Noise, which does not compress: about 3 bytes a pixel."""
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


def wav(seconds=2.0, rate=24000):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(np.arange(int(seconds * rate)) * 0.06)).astype("<i2").tobytes())
    return buffer.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{b64(data)}"


def pixels(encoded):
    """Of a PNG given as base64 or as a data URL."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded.rpartition(",")[2])))
    assert image.format == "PNG"
    return np.asarray(image).astype(int)


def image_of(response):
    assert response.status_code == 200, response.text
    return pixels(response.json()["data"][0]["b64_json"])


def frames_of(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)


def sound_of(data):
    """The sample rate and the samples, one row a frame."""
    with wave.open(io.BytesIO(data)) as file:
        return file.getframerate(), np.frombuffer(file.readframes(-1), "<i2").reshape(-1, file.getnchannels())


def distance(a, b):
    return float(np.abs(a - b).mean())


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def phone_photo(width=96, height=64):
    """A JPEG that lies on its side, with EXIF orientation 6, and the PNG that a viewer would show."""
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = saved(Image.open(io.BytesIO(png(height, width))), "JPEG", exif=exif)
    return jpeg, saved(Image.fromarray(np.rot90(np.asarray(Image.open(io.BytesIO(jpeg))), -1)))


def cut_out(hidden):
    """The left half is transparent, and of that colour."""
    values = np.asarray(Image.open(io.BytesIO(png())).convert("RGBA")).copy()
    values[:, :32] = (*hidden, 0)
    return saved(Image.fromarray(values))


def recording(container, codec, seconds=2.0, rate=48000):
    samples = (8000 * np.sin(np.arange(int(seconds * rate)) * 0.03)).astype("<i2")
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate = rate
    with av.open(buffer := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, rate, layout="mono")
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def mp4(frames, width=48, height=32, rate=16, seed=0):
    """Noise, unless `frames` holds the arrays."""
    if isinstance(frames, int):
        frames = np.random.default_rng(seed).integers(0, 256, (frames, height, width, 3), np.uint8)
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        stream = file.add_stream("libx264", rate, {"qp": "0"}, width=frames[0].shape[1], height=frames[0].shape[0])
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode(None))
    return buffer.getvalue()
