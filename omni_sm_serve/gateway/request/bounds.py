"""Validates a request's numbers, and bounds the steps, frames, outputs and pixels that it may ask for."""

import math
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.gateway.request.normalize import size_in
from omni_sm_serve.protocol.fields import Type, counted_by, holders, rules_of
from omni_sm_serve.protocol.routes import VIDEO, VIDEO_JOBS, Route
from omni_sm_serve.protocol.values import Fields, each
from omni_sm_serve.settings import Settings

_LENGTHS = frozenset({"seconds", "duration", "enable_frame_interpolation"})
_SCHEDULES = ("sigmas", "timesteps")  # lists with one entry for each step
_DEVICE = re.compile(r"(cpu|cuda|npu|xpu|musa)(:\d+)?")
# The checks for the types that are not numeric.
_IS_VALID: dict[Type, Callable[[Any], object]] = {
    Type.TEXT: lambda value: not isinstance(value, (dict, int, float)),
    Type.LIST: lambda value: isinstance(value, list),
    Type.DEVICE: lambda value: _DEVICE.fullmatch(str(value)),
}
_SEEDS = range(-(2**63), 2**64)
_ENGINE_FPS, _ENGINE_SIDE = 24, 1024
_USUAL_SECONDS = 4
# What a factor counts as if the request leaves it to the model.
_USUAL_WORK = {"pixels": 832 * 480, "frames": 1, "steps": 50, "outputs": 1}


class Bounds:
    """Enforces the OMNI_SM_MAX_* limits and the limit on pixels, wherever in the body a value is."""

    def __init__(self, settings: Settings) -> None:
        self._most = {"steps": settings.max_steps, "frames": settings.max_frames, "outputs": settings.max_outputs}
        self._most_work = settings.max_work

    def check(self, fields: Fields, ignored: Container[str], abilities: Abilities) -> None:
        read = {name: value for name, value in fields.items() if name not in ignored} if ignored else fields
        largest: dict[str, float] = {}
        for holder in holders(read):
            for name, value in holder.items():
                if what := counted_by(name):
                    is_schedule = name in _SCHEDULES and isinstance(value, list)
                    self._bound(name, what, len(value) if is_schedule else _largest(value), largest)
            if not _LENGTHS.isdisjoint(holder):
                self._bound("The video", "frames", _frames_of(holder), largest)
            largest["pixels"] = max(largest.get("pixels", 0), _checked_pixels(holder, abilities.max_pixels))
        if isinstance(batch := read.get("items", read.get("messages")), list) and _is_batch(read, batch):
            outputs = _largest([1, read.get("n"), read.get("num_outputs_per_prompt")])
            self._bound("The batch", "outputs", len(batch) * outputs, largest)
        self._check_work(largest)

    def _check_work(self, largest: dict[str, float]) -> None:
        """Bounds the product of all factors, each of which may be within its own limit."""
        work = math.prod(largest.get(what) or usual for what, usual in _USUAL_WORK.items()) / 1e9
        if work > self._most_work:
            raise BadRequestError(
                f"Pixels, frames, steps and outputs multiply to {work:,.0f} billion. The limit is "
                f"{self._most_work:,g} billion (OMNI_SM_MAX_WORK). Ask for less of one of them."
            )

    def _bound(self, name: str, what: str, count: float, largest: dict[str, float]) -> None:
        largest[what] = max(count, largest.get(what, 0))
        if count > self._most[what]:
            raise BadRequestError(
                f"{name} asks for {count:,.0f} {what}. The limit is {self._most[what]:,} (OMNI_SM_MAX_{what.upper()}).",
                param=name if name.isidentifier() else None,
            )


def validate_values(route: Route, fields: Fields, ignored: Container[str], *, draws: bool) -> None:
    """Validates each field whose row has a type or a bound, if the row names this body or a diffusion stage gets it.

    The stage would find a bad value only while it holds the GPU, and would fail the whole batch.
    """
    for name, value in fields.items():
        rules = rules_of(name)
        wanted = rules.type or (None if rules.at_most is None else Type.NUMBER)
        # The engine compares a chat's scales with 1, also those that the pipeline then leaves unread.
        is_unseen = name in ignored and not (route.is_chat and draws and rules.type is Type.NUMBER)
        if wanted is None or is_unseen or value in ("", None) or not (draws or route.body in rules.bodies):
            continue
        if wanted in _IS_VALID:
            if value and not _IS_VALID[wanted](value):
                raise BadRequestError(f"{name} must be {wanted.value}.", param=name)
            continue
        number = _validated_number(name, wanted, value)
        if rules.at_most is not None and _largest(value) > rules.at_most:
            raise BadRequestError(f"{name} must be at most {rules.at_most:,}.", param=name)
        if route.is_chat:  # the other routes have schemas that convert it
            fields[name] = number


def complete_render(route: Route, fields: Fields, ignored: Container[str], abilities: Abilities) -> None:
    """Validates a render's size, and completes a video's size and length."""
    is_video = route in (VIDEO, VIDEO_JOBS)
    if fields.get("size"):
        fields["size"] = _size_to_request(fields["size"], abilities, is_video=is_video)
    for side in ("width", "height") if route.is_chat else ():  # only chat reads a side that is not part of `size`
        if side not in ignored and fields.get(side):
            _rounded([fields[side]], side, abilities)
    if is_video:
        set_video_length(fields, abilities)


def _validated_number(name: str, wanted: Type, value: Any) -> float:
    if type(value) is int and 0 < value < 2**63:  # as nearly all are
        return value
    number = _number(each(value)[-1]) if each(value) and not isinstance(value, bool) else math.nan
    if wanted is Type.SEED:
        # Text and floats lose digits on their way through float().
        seed = value if isinstance(value, int) else int(value) if re.fullmatch(r"-?\d{1,30}", str(value)) else number
        if not number.is_integer() or int(seed) not in _SEEDS:
            raise BadRequestError(f"{name} must be {wanted.value}.", param=name)
        return int(seed)
    is_whole = wanted is Type.WHOLE
    if not math.isfinite(number) or (wanted is not Type.NUMBER and number <= 0) or (is_whole and number % 1):
        raise BadRequestError(f"{name} must be {wanted.value}, not {quoted(value, 20)}.", param=name)
    return int(number) if is_whole else number


def _size_to_request(given: Any, abilities: Abilities, *, is_video: bool) -> str:
    """Validates a size. A video's is rounded as the model would round it, as a job reports its size before it runs."""
    size = size_in(given)
    if size is None or not all(size):
        raise BadRequestError(f"size must be WIDTHxHEIGHT, such as 1024x768, not {quoted(given, 30)}.", param="size")
    nearest = _rounded(size, "size", abilities)
    return nearest if is_video else str(given)


def _rounded(sides: Sequence[int], name: str, abilities: Abilities) -> str:
    """Returns a size or one side as the model would round it. Raises if the model would fail instead."""
    multiple = abilities.size_multiple or 1
    nearest = "x".join(str(max(multiple, side - side % multiple)) for side in sides)
    if min(sides) < multiple or (not abilities.rounds_size and any(side % multiple for side in sides)):
        _checked_pixels({"size": nearest} if name == "size" else {name: nearest}, abilities.max_pixels)
        raise BadRequestError(
            f"This model needs a width and height that are multiples of {multiple}. {nearest} would work.", param=name
        )
    return nearest


def sides_asked(route: Route, fields: Fields) -> tuple[float, float]:
    """Returns the width and height that an image is asked to have, with 0 for one that is left to the model."""
    sides = (_largest(fields.get("width")), _largest(fields.get("height"))) if route.is_chat else (0, 0)
    return sides if all(sides) else size_in(fields.get("size")) or sides


def is_made_as_asked(fields: Fields, abilities: Abilities) -> bool:
    """Returns whether the result is certain to have the size that was asked for."""
    size, multiple = size_in(fields.get("size")), abilities.size_multiple
    return bool(size and multiple and not (size[0] % multiple or size[1] % multiple))


def set_video_length(fields: Fields, abilities: Abilities) -> None:
    """Writes the frames that the model will make, and the seconds that a job reports for them."""
    if _largest(fields.get("num_outputs_per_prompt")) > 1:
        raise BadRequestError(
            "The engine would render several videos and return only the first. Send one request for each video.",
            param="num_outputs_per_prompt",
        )
    if given := fields.get("seconds"):
        fields["seconds"] = str(_validated_number("seconds", Type.WHOLE, given))
    if "video" not in (abilities.outputs or ()) or abilities.chooses_length:
        return
    if not (given or fields.get("num_frames")) and abilities.usual_frames:
        fields["num_frames"] = str(abilities.usual_frames)
    if (multiple := abilities.frame_multiple) and 0 < (frames := frames_asked(fields)) < 2**31:
        fields["num_frames"] = str(int(frames) // multiple * multiple + 1)
    if given and not lengths_differ(fields):
        return
    # A job reports `seconds`, and 4 if it is missing. Given both, the engine goes by the frames.
    seconds = _seconds_of_frames(fields)
    fields["seconds"] = str(max(1, round(seconds)) if seconds else _USUAL_SECONDS)


def lengths_differ(fields: Fields) -> bool:
    """Returns whether `seconds` and `num_frames` disagree by a second or more."""
    asked, made = _largest(fields.get("seconds")), _seconds_of_frames(fields)
    return bool(asked and made) and abs(asked - made) >= 1


def _seconds_of_frames(fields: Fields) -> float:
    return min(1e9, _largest(fields.get("num_frames")) / (_largest(fields.get("fps")) or _ENGINE_FPS))


def _number(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        return math.nan


def _largest(value: Any) -> float:
    """Returns the largest positive number among a field's values, or 0 if it has none."""
    return max((number for number in map(_number, each(value)) if number > 0), default=0)


def frames_asked(holder: Fields) -> float:
    seconds = _largest(holder.get("seconds")) or _largest(holder.get("duration"))
    return _largest(holder.get("num_frames")) or seconds * (_largest(holder.get("fps")) or _ENGINE_FPS)


def number_in(fields: Fields, name: str, usual: float) -> float:
    """Returns the field's number, or `usual` if it is left out. Anything that is not a positive number gives 0."""
    return usual if fields.get(name) in (None, "") else _largest(fields[name])


def _frames_of(holder: Fields) -> float:
    frames = frames_asked(holder)
    if str(holder.get("enable_frame_interpolation")).lower() in ("true", "1", "on", "yes", "t", "y"):
        return float(max(1, frames) * 2 ** min(64, _largest(holder.get("frame_interpolation_exp")) or 1))
    return frames


def _is_batch(fields: Fields, batch: list[Any]) -> bool:
    return "items" in fields or (bool(batch) and isinstance(batch[0], list))


def _checked_pixels(holder: Fields, most: int | None) -> float:
    sizes: list[tuple[float, float]] = [size for text in each(holder.get("size")) if (size := size_in(text))]
    if "width" in holder or "height" in holder:
        width, height = (_largest(holder.get(side)) or _ENGINE_SIDE for side in ("width", "height"))
        sizes.append((width, height))
    if "resolution" in holder:
        sizes.append((side := _largest(holder["resolution"]), side))
    for width, height in sizes:
        if most and width * height > most:
            raise BadRequestError(
                f"{width:.0f}x{height:.0f} is over the limit of {most:,} pixels (SM_VLLM_MAX_GENERATED_IMAGE_SIZE).",
                param="size",
            )
    return max((width * height for width, height in sizes), default=0)
