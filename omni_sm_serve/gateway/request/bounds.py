"""How much one request may ask for: steps, frames, outputs and pixels."""

import math
import re
from collections.abc import Callable, Container, Iterator
from functools import lru_cache
from typing import Any

from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.gateway.request.normalize import size_in
from omni_sm_serve.protocol.routes import VIDEO, VIDEO_JOBS, Lora, Route
from omni_sm_serve.protocol.values import Fields, each
from omni_sm_serve.settings import Settings

# Pipelines read their own settings in these, under names of their own.
_NESTS = frozenset(
    {"extra_body", "extra_params", "extra_args", "sampling_params", "sampling_params_list", "video_params", "session"}
)
_COUNTS = {
    "steps": re.compile(r"(num_)?(inference_|sampling_|time)?steps?|\w*_inference_steps(_\w+)?|sigmas"),
    "frames": re.compile(r"num_frames|frame_num|video_length"),
    "outputs": re.compile(r"n|num_(outputs|images|videos|waveforms)_per_prompt"),
}
_LENGTHS = frozenset({"seconds", "duration", "enable_frame_interpolation"})
_SCHEDULES = ("sigmas", "timesteps")  # one entry a step
_WHOLE = frozenset(
    {"n", "num_outputs_per_prompt", "num_inference_steps", "num_frames", "width", "height", "resolution", "layers"}
)
_POSITIVE = frozenset({"fps", "flow_shift", "audio_length"})
_DEVICE = re.compile(r"(cpu|cuda|npu|xpu|musa)(:\d+)?")
_MOST_FPS = 1000
_NUMBERS = _WHOLE | _POSITIVE | {"seed", "guidance_scale", "guidance_scale_2", "true_cfg_scale", "cfg_scale"}
_OTHER_VALUES: dict[str, tuple[Callable[[Any], object], str]] = {
    "negative_prompt": (lambda value: not isinstance(value, (dict, int, float)), "text"),
    "modalities": (lambda value: isinstance(value, list), 'a list, such as ["image"]'),
    "generator_device": (lambda value: _DEVICE.fullmatch(str(value)), "cpu or cuda"),
    "fps": (lambda value: _largest("", value) <= _MOST_FPS, f"at most {_MOST_FPS:,}"),
}
_SEEDS = range(-(2**63), 2**64)
_ENGINE_FPS, _ENGINE_SIDE = 24, 1024
_USUAL_SECONDS = 4


class Bounds:
    def __init__(self, settings: Settings) -> None:
        self._most = {"steps": settings.max_steps, "frames": settings.max_frames, "outputs": settings.max_outputs}

    def check(self, fields: Fields, ignored: Container[str], abilities: Abilities) -> None:
        read = {name: value for name, value in fields.items() if name not in ignored} if ignored else fields
        for holder in _holders(read):
            for name, value in holder.items():
                if what := _counted_by(name[:64]):
                    self._bound(name, what, _largest(name, value))
            if not _LENGTHS.isdisjoint(holder):
                self._bound("The video", "frames", _frames_of(holder))
            _check_pixels(holder, abilities.max_pixels)
        if isinstance(batch := read.get("items", read.get("messages")), list) and _is_batch(read, batch):
            outputs = _largest("", [1, read.get("n"), read.get("num_outputs_per_prompt")])
            self._bound("The batch", "outputs", len(batch) * outputs)

    def _bound(self, name: str, what: str, count: float) -> None:
        if count > self._most[what]:
            raise BadRequestError(
                f"{name} asks for {count:,.0f} {what}. The limit is {self._most[what]:,} (OMNI_SM_MAX_{what.upper()}).",
                param=name if name.isidentifier() else None,
            )


def settle_render(route: Route, fields: Fields, ignored: Container[str], abilities: Abilities) -> None:
    """For a diffusion stage, which finds a bad value only on the GPU's time, and takes its batch down with it."""
    for name in _NUMBERS.intersection(fields):
        if name not in ignored and fields[name] not in ("", None):
            number = _valid(name, fields[name])
            if route.lora is Lora.EITHER:  # the other routes have schemas that do this
                fields[name] = number
    for name in _OTHER_VALUES.keys() & fields.keys():
        is_valid, wanted = _OTHER_VALUES[name]
        if fields[name] and name not in ignored and not is_valid(fields[name]):
            raise BadRequestError(f"{name} must be {wanted}.", param=name)
    is_video = route in (VIDEO, VIDEO_JOBS)
    if fields.get("size"):
        fields["size"] = _size_made(fields["size"], abilities, is_video=is_video)
    if is_video:
        _settle_length(fields, abilities)


def _valid(name: str, value: Any) -> float:
    if type(value) is int and 0 < value < 2**63:  # as nearly all are
        return value
    number = _number(each(value)[-1]) if each(value) and not isinstance(value, bool) else math.nan
    if name == "seed":
        # Text and floats lose digits on their way through float().
        seed = value if isinstance(value, int) else int(value) if re.fullmatch(r"-?\d{1,30}", str(value)) else number
        if not number.is_integer() or int(seed) not in _SEEDS:
            raise BadRequestError("seed must be a whole number that fits in 64 bits.", param=name)
        return int(seed)
    is_whole = name in _WHOLE or name == "seconds"
    if is_whole and not (number.is_integer() and number >= 1):
        raise BadRequestError(f"{name} must be a whole number from 1 up, not {quoted(value, 20)}.", param=name)
    if not math.isfinite(number) or (name in _POSITIVE and number <= 0):
        raise BadRequestError(
            f"{name} must be a number{' above 0' * (name in _POSITIVE)}, not {quoted(value, 20)}.", param=name
        )
    return int(number) if is_whole else number


def _size_made(given: Any, abilities: Abilities, *, is_video: bool) -> str:
    """A video job states its size before it has run, so it is asked for the one that it will have."""
    size, multiple = size_in(given), abilities.size_multiple or 1
    if size is None or not all(size):
        raise BadRequestError(f"size must be WIDTHxHEIGHT, such as 1024x768, not {quoted(given, 30)}.", param="size")
    if not (size[0] % multiple or size[1] % multiple):
        return str(given)
    nearest = "x".join(str(max(multiple, side - side % multiple)) for side in size)
    if min(size) < multiple or not abilities.rounds_size:
        raise BadRequestError(
            f"This model needs a width and height that are multiples of {multiple}. {nearest} would work.", param="size"
        )
    return nearest if is_video else str(given)


def is_made_as_asked(fields: Fields, abilities: Abilities) -> bool:
    size, multiple = size_in(fields.get("size")), abilities.size_multiple
    return bool(size and multiple and not (size[0] % multiple or size[1] % multiple))


def _settle_length(fields: Fields, abilities: Abilities) -> None:
    if _largest("", fields.get("num_outputs_per_prompt")) > 1:
        raise BadRequestError(
            "The engine would render them all and return only the first. Send one request for each video.",
            param="num_outputs_per_prompt",
        )
    if given := fields.get("seconds"):
        fields["seconds"] = str(_valid("seconds", given))
    if "video" not in (abilities.outputs or ()) or abilities.chooses_length or (given and not lengths_differ(fields)):
        return
    if not fields.get("num_frames") and abilities.usual_frames:
        fields["num_frames"] = str(abilities.usual_frames)
    # A job reports this, and otherwise always 4. The engine goes by the frames, where it has both.
    seconds = _seconds_of_frames(fields)
    fields["seconds"] = str(max(1, round(seconds)) if seconds else _USUAL_SECONDS)


def lengths_differ(fields: Fields) -> bool:
    asked, made = _largest("", fields.get("seconds")), _seconds_of_frames(fields)
    return bool(asked and made) and abs(asked - made) >= 1


def _seconds_of_frames(fields: Fields) -> float:
    return min(1e9, _largest("", fields.get("num_frames")) / (_largest("", fields.get("fps")) or _ENGINE_FPS))


def _holders(holder: Fields) -> Iterator[Fields]:
    yield holder
    for name in _NESTS.intersection(holder):
        for inner in each(holder[name]):
            if isinstance(inner, dict):
                yield from _holders(inner)


@lru_cache(maxsize=1024)
def _counted_by(name: str) -> str | None:
    return next((what for what, pattern in _COUNTS.items() if pattern.fullmatch(name)), None)


def _number(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        return math.nan


def _largest(name: str, value: Any) -> float:
    """Zero for what is no number."""
    if not isinstance(value, list):
        return number if (number := _number(value)) > 0 else 0
    return (
        len(value) if name in _SCHEDULES else max((number for number in map(_number, value) if number > 0), default=0)
    )


def _frames_of(holder: Fields) -> float:
    seconds = _largest("", holder.get("seconds")) or _largest("", holder.get("duration"))
    frames = _largest("", holder.get("num_frames")) or seconds * (_largest("", holder.get("fps")) or _ENGINE_FPS)
    if str(holder.get("enable_frame_interpolation")).lower() in ("true", "1", "on", "yes", "t", "y"):
        return float(max(1, frames) * 2 ** min(64, _largest("", holder.get("frame_interpolation_exp")) or 1))
    return frames


def _is_batch(fields: Fields, batch: list[Any]) -> bool:
    return "items" in fields or (bool(batch) and isinstance(batch[0], list))


def _check_pixels(holder: Fields, most: int | None) -> None:
    if most is None:
        return
    sizes: list[tuple[float, float]] = [size for text in each(holder.get("size")) if (size := size_in(text))]
    if "width" in holder or "height" in holder:
        width, height = (_largest("", holder.get(side)) or _ENGINE_SIDE for side in ("width", "height"))
        sizes.append((width, height))
    if "resolution" in holder:
        sizes.append((side := _largest("", holder["resolution"]), side))
    for width, height in sizes:
        if width * height > most:
            raise BadRequestError(
                f"{width:.0f}x{height:.0f} is over the limit of {most:,} pixels (SM_VLLM_MAX_GENERATED_IMAGE_SIZE).",
                param="size",
            )
