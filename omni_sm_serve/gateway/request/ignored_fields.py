"""Finds the fields of a request that nothing will read, for the log, the reply's attributes and `strict=true`."""

import difflib
import math
import re
from functools import lru_cache
from urllib.parse import quote

from omni_sm_serve.engine_info import Abilities, EngineFacts
from omni_sm_serve.errors import BadRequestError, quoted
from omni_sm_serve.gateway.request import bounds, chat_messages
from omni_sm_serve.gateway.request.normalize import draws, size_in
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.fields import CONTAINERS, names_where, rules_of, unlisted_in
from omni_sm_serve.protocol.routes import AUDIO, CHAT, SPEECH_BATCH, Route
from omni_sm_serve.protocol.values import Fields, each

# Plain text that is sent as a form parses to one long name, and that must not be logged.
_FIELD_NAME = re.compile(r"[\w\[\].-]{1,60}")
_MAY_BE_OVERRULED = frozenset({"width", "height", "seconds"})
# The header also has to hold the count of further names, a rounded size or length, the id, the usage and the versions.
_RESERVED_CHARS = 420
_MAX_LISTED = 20
# A model that reads these reads `strength` only beside one of them.
_INPAINTING = ("mask_image", "reference_image")
_NEEDING_ANOTHER = names_where(lambda row: row.needs)


def known_names(route: Route, facts: EngineFacts) -> frozenset[str] | None:
    """Returns the fields that this model reads on the route, or None if that is not known."""
    profile = facts.profile
    return _known(route, facts.field_names.get(route.path), profile.kind, profile.abilities.chat_fields)


@lru_cache(maxsize=64)
def _known(
    route: Route, listed: frozenset[str] | None, kind: str, chat_fields: tuple[str, ...]
) -> frozenset[str] | None:
    if listed is None:
        return route.form.text.union(route.form.files, route.form.json, unlisted_in(route.body)) if route.form else None
    if route is SPEECH_BATCH:
        return listed.union(unlisted_in(route.body), (f"items.{name}" for name in unlisted_in(route.body)))
    if not route.is_chat:
        return listed | unlisted_in(route.body)
    if kind == "autoregressive":
        return listed | unlisted_in("omni chat")
    if not chat_fields:
        return None
    # Chat has the schema of a language model, of which a diffusion model reads little.
    known = unlisted_in("diffusion chat").union(
        chat_fields, () if kind == "diffusion" else listed | unlisted_in("omni chat")
    )
    return known if route is CHAT else known - {"stream", "stream_options"}


def find(route: Route, fields: Fields, facts: EngineFacts) -> list[str]:
    """Returns the names of the fields that would have no effect."""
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
    if route.is_chat and facts.profile.kind == "diffusion":
        names += chat_messages.unread(fields.get("messages"))
    most = facts.profile.abilities.max_masked_pixels
    if most and "mask_image" in fields and math.prod(size_in(fields.get("size")) or ()) > most:
        names.append("size")
    if draws(route, facts.profile) or route is AUDIO:
        names += [name for name in _unread_by_model(route, fields, facts.profile.abilities) if name not in names]
    return names + _overruled(route, fields, known)


def _unread_by_model(route: Route, fields: Fields, abilities: Abilities) -> list[str]:
    names = [name for name in dict.fromkeys(abilities.unread_fields) if _is_set(fields.get(name))]
    names += [name for name in _NEEDING_ANOTHER if fields.get(name) and fields.get(rules_of(name).needs or "") is None]
    if abilities.max_masked_pixels and _is_set(fields.get("strength")) and fields.keys().isdisjoint(_INPAINTING):
        names.append("strength")
    if guidance := abilities.guidance:
        scale = bounds.number_in(fields, guidance.field, guidance.usual)
        second = 0 if "guidance_scale_2" in names else bounds.number_in(fields, "guidance_scale_2", 0)
        is_on, negative = max(scale, second) > guidance.off_at, fields.get("negative_prompt")
        lacks_negative = negative is None or (route.form and negative == "")  # a form's empty field is a missing one
        if negative and not is_on:
            names.append("negative_prompt")
        elif is_on and guidance.needs_negative_prompt and lacks_negative and _is_set(fields.get(guidance.field)):
            names.append(guidance.field)
    return names


def _is_set(value: object) -> bool:
    return value is not False and value not in (None, "", "false")


def _overruled(route: Route, fields: Fields, known: frozenset[str]) -> list[str]:
    """Returns the fields that lose to another. A width and height that agreed with `size` have been merged into it."""
    if _MAY_BE_OVERRULED.isdisjoint(fields):
        return []
    sides: list[str] = [side for side in ("width", "height") if fields.get(side) and side in known]
    if route.is_chat:  # chat goes by the sides, and can do with one
        return [] if not fields.get("size") else ["size"] if len(sides) == 2 else sides
    return [*sides, "seconds"] if "seconds" in known and bounds.lengths_differ(fields) else sides


def refusal(name: str, route: Route, facts: EngineFacts) -> BadRequestError:
    """Returns the error for an ignored field under `strict=true`, with a hint at what was meant."""
    known = sorted(known_names(route, facts) or ())
    guidance = facts.profile.abilities.guidance
    if name in facts.profile.abilities.unread_fields:
        hint = "This model does not read it."
    elif name == "strength" and name in known:
        hint = "It applies only together with mask or reference_image."
    elif guidance and name == "negative_prompt":
        hint = f"It applies only while {guidance.field} is above {guidance.off_at:g}."
    elif name in known and (
        needed := "negative_prompt" if guidance and name == guidance.field else rules_of(name).needs
    ):
        hint = f"It applies only together with {needed}."
    elif name in known or name.partition(".")[0] in CONTAINERS:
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
    """Returns a near spelling, or else a name that shares a word, as `steps` does with `num_inference_steps`."""
    words = set(re.split(r"[_.]", name)) - {"num", "id"}
    related = [other for other in known if words.intersection(other.split("_"))]
    searches = ((known, 0.8), (related, 0.0), (known, 0.6))
    return next((match for pool, least in searches for match in difflib.get_close_matches(name, pool, 1, least)), None)


def shown(names: list[str]) -> list[str]:
    """Returns the names for the log and the header. Any that is not a plain name, or does not fit, is only counted."""
    listed: list[str] = []
    for name in filter(_FIELD_NAME.fullmatch, names):
        if len(listed) == _MAX_LISTED or len(attribute([*listed, name])) > limits.ATTRIBUTE_CHARS - _RESERVED_CHARS:
            break
        listed.append(name)
    return listed if len(listed) == len(names) else [*listed, f"{len(names) - len(listed)}_more"]


def attribute(names: list[str]) -> bytes:
    """Returns the reply's custom attribute that lists the names."""
    return b"ignored=" + "+".join(quote(name, safe="[]") for name in names).encode()
