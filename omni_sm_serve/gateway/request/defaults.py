"""Fills in the sampling settings that a request leaves out. The engine would do so on some routes only."""

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.gateway.request.normalize import draws
from omni_sm_serve.protocol.routes import AUDIO, EDITS, Route
from omni_sm_serve.protocol.values import Fields

_ON_EVERY_ROUTE = ("num_inference_steps", "guidance_scale", "seed")


def for_route(route: Route, profile: EngineProfile) -> Fields:
    """Returns the defaults as fields of this route, which is nothing unless it renders."""
    given = profile.sampling_defaults
    if not (given and (draws(route, profile) or route is AUDIO)):
        return {}
    names = _ON_EVERY_ROUTE if route is AUDIO else (*_ON_EVERY_ROUTE, "true_cfg_scale")
    fields: Fields = {name: given[name] for name in names if name in given}
    if route not in (AUDIO, EDITS) and "width" in given and "height" in given:  # an edit has the size of its image
        fields["size"] = f"{given['width']}x{given['height']}"
    return fields


def apply(route: Route, fields: Fields, profile: EngineProfile) -> None:
    for name, value in for_route(route, profile).items():
        is_overruled = name == "size" and not fields.keys().isdisjoint(("width", "height", "video_params"))
        if fields.get(name) in (None, "") and not is_overruled:
            fields[name] = str(value) if route.form else value
