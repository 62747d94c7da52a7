"""Rewrites the field names and values of other APIs, which the engine would ignore, into the engine's own."""

import re
from functools import lru_cache
from typing import Any

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.gateway.request import chat_messages
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.fields import CONTAINERS, aliases_in
from omni_sm_serve.protocol.routes import CHAT, Route
from omni_sm_serve.protocol.values import Fields, each

_SIZE = re.compile(r"\s*(\d{1,9})\s*[xX*\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*", re.ASCII)


def draws(route: Route, profile: EngineProfile) -> bool:
    """Returns whether the request's size and steps go to a diffusion stage."""
    return route.always_draws or (route.is_chat and profile.kind in ("diffusion", "mixed"))


def returns_images(route: Route, fields: Fields, profile: EngineProfile) -> bool:
    """Returns whether a diffusion stage answers with images. A chat can ask such a model for text alone."""
    if not route.is_chat:
        return route.makes == "image"
    modalities = fields.get("modalities") or profile.abilities.outputs or ["image"]
    return draws(route, profile) and isinstance(modalities, list | tuple) and "image" in modalities


def translate(route: Route, fields: Fields, profile: EngineProfile) -> None:
    """Rewrites the fields in place. One that contradicts another stays as it is, and is later reported as ignored."""
    for name in CONTAINERS:
        if name in fields:
            _unpack(route, fields, name)
    if "inputs" in fields:
        _rename_inputs(route, fields)
    # On the text routes, null can mean something other than the default.
    if route.form or (route.renders and (not route.is_chat or profile.kind == "diffusion")):
        for name in [name for name, value in fields.items() if value is None]:
            del fields[name]
    if draws(route, profile):
        merge_size(fields)
    body = route.body
    if route.is_chat and profile.kind == "diffusion":
        chat_messages.translate(fields.get("messages"))
        body = "diffusion chat"
    aliases = aliases_in(body)
    # The engine's chat has this alias too, except for a few pipelines, of whose fields nothing is known here.
    if route.is_chat and (profile.abilities.guidance or profile.abilities.unread_fields):
        aliases = {**aliases, "cfg_scale": "true_cfg_scale"}
    for old, new in aliases.items():
        if old in fields and fields.setdefault(new, fields[old]) == fields[old]:
            del fields[old]


def size_in(text: Any) -> tuple[int, int] | None:
    return _size_in(text) if isinstance(text, str) and len(text) < 64 else None


@lru_cache(maxsize=256)
def _size_in(text: str) -> tuple[int, int] | None:
    found = _SIZE.fullmatch(text)
    return (int(found[1]), int(found[2])) if found else None


def _unpack(route: Route, fields: Fields, container: str) -> None:
    """Moves the fields of `extra_body` or `parameters` to the top level. Those that conflict stay where they are."""
    left = {}
    for inner in each(fields[container]):
        if route.form and isinstance(inner, str) and jsoncodec.looks_like_object(inner[:256].encode()):
            inner = jsoncodec.decode(inner.encode(), container)
        if not isinstance(inner, dict):
            if route.form and container == "extra_body":
                raise BadRequestError("extra_body must be a JSON object.", param=container)
            return
        for name, value in inner.items():
            if name in CONTAINERS or (value is not None and fields.get(name) not in (None, value)):
                left[name] = value
            elif value is not None:
                fields[name] = value
    if left and route.form and container == "extra_body":
        raise BadRequestError(f"{quoted(next(iter(left)))} is given both in extra_body and beside it.")
    fields[container] = left
    if not left:
        del fields[container]


def _rename_inputs(route: Route, fields: Fields) -> None:
    if route is CHAT and "messages" not in fields and isinstance(fields["inputs"], str):
        fields["messages"] = [{"role": "user", "content": fields.pop("inputs")}]
    elif name := next((name for name in route.inputs if name not in fields), None):
        fields[name] = fields.pop("inputs")


def merge_size(fields: Fields) -> None:
    """Writes `size` as WIDTHxHEIGHT, and merges `width` and `height` into it unless they contradict it."""
    size = fields.get("size")
    if pair := size_in(size):
        fields["size"] = f"{pair[0]}x{pair[1]}"
    elif isinstance(size, str) and size.strip().lower() == "auto":
        del fields["size"]
    if "width" in fields and "height" in fields:
        given = "x".join(str(fields[side]).removesuffix(".0") for side in ("width", "height"))
        if (fields.get("size") or given) == given and all(fields[side] != "" for side in ("width", "height")):
            fields["size"] = given
            del fields["width"], fields["height"]
