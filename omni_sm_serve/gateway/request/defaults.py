"""Fills in the sampling settings that a request leaves out. The engine would do so on some routes only."""

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.gateway.request.media.locate import find_media
from omni_sm_serve.gateway.request.normalize import draws, merge_size
from omni_sm_serve.protocol.routes import AUDIO, EDITS, VIDEO, VIDEO_JOBS, Route
from omni_sm_serve.protocol.values import Fields

_ON_EVERY_ROUTE = ("num_inference_steps", "guidance_scale", "seed")
_SIDES = ("width", "height")
# A default also gives way to these fields, which say the same in other words.
_RIVALS = {"size": (*_SIDES, "video_params"), "num_frames": ("seconds", "video_params"), "fps": ("video_params",)}


def for_route(route: Route, profile: EngineProfile) -> Fields:
    """Returns the defaults as fields of this route, which is nothing unless it renders."""
    given = profile.sampling_defaults
    if not (given and (draws(route, profile) or route is AUDIO)):
        return {}
    names = [*_ON_EVERY_ROUTE] if route is AUDIO else [*_ON_EVERY_ROUTE, "true_cfg_scale"]
    names += ["num_frames", "fps"] if route in (VIDEO, VIDEO_JOBS) else []
    fields: Fields = {name: given[name] for name in names if name in given}
    if route not in (AUDIO, EDITS) and "width" in given and "height" in given:  # an edit has the size of its image
        fields["size"] = f"{given['width']}x{given['height']}"
    return fields


def apply(route: Route, fields: Fields, profile: EngineProfile) -> Fields:
    """Adds the defaults to the fields, and returns those that it has added."""
    usual = for_route(route, profile)
    if "size" in usual and route.is_chat and find_media(route, fields, users_alone=True):  # it is an edit
        del usual["size"]
    missing = [side for side in _SIDES if _lacks(fields, side)]
    if "size" in usual and len(missing) == 1 and _lacks(fields, "size"):
        fields[missing[0]] = profile.sampling_defaults[missing[0]]
        merge_size(fields)
    added = {
        name: str(value) if route.form else value
        for name, value in usual.items()
        if _lacks(fields, name, *_RIVALS.get(name, ()))
    }
    fields |= added
    return added


def _lacks(fields: Fields, *names: str) -> bool:
    return all(fields.get(name) in (None, "") for name in names)
