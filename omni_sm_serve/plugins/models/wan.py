"""Hands Wan its input image, and reads VACE's references, source video and mask, which the gateway sends as files."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import av
from PIL import Image, ImageOps, ImageSequence

from omni_sm_serve.plugin_api import INPUT_ROLES
from omni_sm_serve.plugins.models.inputs import white_where_edited
from omni_sm_serve.protocol.media import sniff_type

# The pipeline's own choice of size, for a reference.
_USUAL_PIXELS, _MULTIPLE = 832 * 480, 16
# VACE was trained with grey wherever it is to paint. It would copy whatever else it found there.
_GREY = (127, 127, 127)


def read_inputs(request: Any) -> None:
    """Puts images in the place of the files, with the source and the mask fitted to the result's size and length."""
    settings, inputs = (
        request.sampling_params,
        request.prompt.get("multi_modal_data") if isinstance(request.prompt, dict) else None,
    )
    if inputs and isinstance(given := inputs.get("image"), list) and len(given) == 1:
        inputs["image"] = given[0]  # an edit comes with a list, which only VACE would take
    if not inputs or not (roles := settings.extra_args.get(INPUT_ROLES)):
        return
    files = list(zip(roles, inputs.pop("video"), strict=True))
    if references := [next(_frames_in(path)).convert("RGB") for role, path in files if role == "reference"]:
        inputs["image"] = references
    paths = dict(files)
    if "source" not in paths:
        return
    if not (settings.width and settings.height):
        settings.width, settings.height = _usual_size(*next(_frames_in(paths["source"])).size)
    size, count = (settings.width, settings.height), settings.num_frames
    source = [
        ImageOps.fit(frame.convert("RGB"), size, Image.Resampling.LANCZOS) for frame in _first(paths["source"], count)
    ]
    white, grey = Image.new("L", size, 255), Image.new("RGB", size, _GREY)
    if "mask" in paths:
        given = [ImageOps.fit(white_where_edited(frame), size) for frame in _first(paths["mask"], len(source))]
        masks = [mask.point(lambda value: 255 * (value >= 128)) for mask in given]
        masks += masks[-1:] * (len(source) - len(masks))
        source = [Image.composite(grey, frame, mask) for frame, mask in zip(source, masks, strict=True)]
    else:
        masks = [white] * len(source)
    missing = count - len(source)  # the model paints these freely
    inputs["video"] = source + [grey] * missing
    inputs["mask"] = [mask.convert("RGB") for mask in masks + [white] * missing]


def _usual_size(width: int, height: int) -> tuple[int, ...]:
    scale = min(1, math.sqrt(_USUAL_PIXELS / (width * height)))
    return tuple(max(1, int(side * scale) // _MULTIPLE) * _MULTIPLE for side in (width, height))


def _first(path: str, count: int) -> Iterator[Image.Image]:
    return itertools.islice(_frames_in(path), count)


def _frames_in(path: str) -> Iterator[Image.Image]:
    """Yields the frames of an image, an animation or a video, as a player shows them."""
    with open(path, "rb") as file:
        is_image = (sniff_type(file.read(4096)) or "").startswith("image/")
        file.seek(0)
        try:
            if is_image:
                yield from (frame.convert("RGBA") for frame in ImageSequence.Iterator(Image.open(file)))
                return
            with av.open(file, "r") as container:
                for frame in container.decode(video=0):
                    yield frame.to_image().rotate(frame.rotation, expand=True)
        except av.FFmpegError as error:
            raise ValueError(f"A video is damaged: {error.strerror}") from None
        except OSError:
            raise ValueError("An animation is damaged or cut off.") from None
