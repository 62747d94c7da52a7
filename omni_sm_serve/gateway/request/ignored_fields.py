"""The fields of a request that nothing will read."""

import difflib
import math
import re
from functools import lru_cache
from urllib.parse import quote

from omni_sm_serve.engine_info import EngineFacts
from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.gateway.request import bounds, chat_messages
from omni_sm_serve.gateway.request.normalize import size_in
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.kinds import CONTAINERS
from omni_sm_serve.protocol.routes import CHAT, IMAGES, SPEECH, SPEECH_BATCH, Lora, Route
from omni_sm_serve.protocol.values import Fields, each

# Read by the engine or by the gateway, and not in the engine's schema.
_UNLISTED = {
    IMAGES: frozenset({"stream"}),
    SPEECH: frozenset({"speaker", "references"}),
    SPEECH_BATCH: frozenset({"speaker", "items.speaker"}),
}
_OMNI_CHAT = frozenset(
    [
        "modalities",
        "audio",
        "voice",
        "speaker",
        "language",
        "instructions",
        "ref_audio",
        "additional_information",
        "sampling_params_list",
        "return_stage_metrics",
    ]
)
# Chat has the schema of a language model, of which a diffusion model reads these.
_DIFFUSION_CHAT = frozenset(
    ["model", "messages", "stream", "stream_options", "user", "audio", "extra_args", "extra_params"]
)
# Plain text that is sent as a form parses to one long name, and that must not be logged.
_FIELD_NAME = re.compile(r"[\w\[\].-]{1,60}")
_MAY_BE_OVERRULED = frozenset({"width", "height", "seconds"})
_NAMED = 20


def known_names(route: Route, facts: EngineFacts) -> frozenset[str] | None:
    profile = facts.profile
    return _known(route, facts.field_names.get(route.path), profile.kind, profile.abilities.chat_fields)


@lru_cache(maxsize=64)
def _known(route: Route, listed: frozenset[str] | None, kind: str, drawing: tuple[str, ...]) -> frozenset[str] | None:
    if listed is None:
        return route.form.text | route.form.files | route.form.json if route.form else None
    if route.lora is not Lora.EITHER:
        return listed | _UNLISTED.get(route, frozenset())
    if kind == "autoregressive":
        return listed | _OMNI_CHAT
    if not drawing:
        return None
    known = _DIFFUSION_CHAT.union(drawing, () if kind == "diffusion" else listed | _OMNI_CHAT)
    return known if route is CHAT else known - {"stream", "stream_options"}


def find(route: Route, fields: Fields, facts: EngineFacts) -> list[str]:
    known = None if route.any_body else known_names(route, facts)
    if known is None:
        return []
    names = []
    for name, value in fields.items():
        if name in CONTAINERS and isinstance(value, dict):
            names += [f"{name}.{key}" for key in value]
        elif name not in known and value is not None and not (route.form and value == ""):
            names.append(name)
    if route is SPEECH_BATCH:
        items = [item for item in each(fields.get("items")) if isinstance(item, dict)]
        inner = (f"items.{name}" for item in items for name, value in item.items() if value is not None)
        names += [name for name in dict.fromkeys(inner) if name not in known]
    if route.lora is Lora.EITHER and facts.profile.kind == "diffusion":
        names += chat_messages.unread(fields.get("messages"))
    most = facts.profile.abilities.max_masked_pixels
    if most and "mask_image" in fields and math.prod(size_in(fields.get("size")) or ()) > most:
        names.append("size")
    return names + _overruled(route, fields, known)


def _overruled(route: Route, fields: Fields, known: frozenset[str]) -> list[str]:
    """Two sides that agreed with the size have become that size by now."""
    if _MAY_BE_OVERRULED.isdisjoint(fields):
        return []
    sides: list[str] = [side for side in ("width", "height") if fields.get(side) and side in known]
    if route.lora is Lora.EITHER:  # chat goes by the sides, and can do with one
        return [] if not fields.get("size") else ["size"] if len(sides) == 2 else sides
    return sides + ["seconds"] * ("seconds" in known and bounds.lengths_differ(fields))


def refusal(name: str, route: Route, facts: EngineFacts) -> BadRequestError:
    known = sorted(known_names(route, facts) or ())
    if name in known or name.partition(".")[0] in CONTAINERS:
        hint = "Another field contradicts it, or is missing."
    elif name.startswith("messages."):
        hint = "This model reads only the text and media of the user's messages."
    elif nearest := _nearest(name[:60].lower(), known):
        hint = f"Did you mean {nearest!r}?"
    else:
        hint = "/openapi.json lists the fields."
    shown = quoted(name) if _FIELD_NAME.fullmatch(name) else "A field"
    return BadRequestError(f"{shown} would be ignored on {route.path}, and strict=true is set. {hint}", param=name)


def _nearest(name: str, known: list[str]) -> str | None:
    """A near spelling, or else a name that shares a word, as `steps` does with `num_inference_steps`."""
    words = set(re.split(r"[_.]", name)) - {"num", "id"}
    related = [other for other in known if words.intersection(other.split("_"))]
    searches = ((known, 0.8), (related, 0.0), (known, 0.6))
    return next((match for pool, least in searches for match in difflib.get_close_matches(name, pool, 1, least)), None)


def shown(names: list[str]) -> list[str]:
    """For the log and the header: what is no plain name, or finds no room, is only counted."""
    listed: list[str] = []
    for name in filter(_FIELD_NAME.fullmatch, names):
        if len(listed) == _NAMED or len(attribute([*listed, name])) > limits.ATTRIBUTE_CHARS - 20:
            break
        listed.append(name)
    return listed + [f"{len(names) - len(listed)}_more"] * (len(listed) < len(names))


def attribute(names: list[str]) -> bytes:
    return b"ignored=" + "+".join(quote(name, safe="[]") for name in names).encode()
