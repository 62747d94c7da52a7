"""Refuses a route or an input that the model cannot serve. When in doubt, it leaves the request to the engine."""

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.request.media.locate import MediaInput
from omni_sm_serve.protocol.fields import Role, media_in
from omni_sm_serve.protocol.routes import (
    AUDIO,
    CHAT,
    EDITS,
    IMAGES,
    SPEECH,
    VIDEO,
    VIDEO_JOBS,
    Lora,
    Route,
)

# The rate that each route writes into its file when a diffusion pipeline does not report its own.
_ASSUMED_RATES = {SPEECH: 24_000, AUDIO: 44_100}
_WHERE_IMAGES_GO = {
    EDITS: "Send it in image.",
    VIDEO: "Send it in input_reference.",
    VIDEO_JOBS: "Send it in input_reference.",
    CHAT: "Send it as an image_url part of a user message.",
}


def route_obstacle(route: Route, profile: EngineProfile) -> str | None:
    """Returns why the model cannot serve the route, or None if it may be able to."""
    abilities = profile.abilities
    outputs = abilities.outputs
    if outputs is None:
        return None
    if route.makes and not _can_make(route.makes, outputs, profile):
        return f"This model makes {' and '.join(outputs)}, and no {route.makes}."
    if route.lora is Lora.MODEL and not route.any_body and profile.kind == "diffusion":
        return "This is a diffusion model, and that route is for language models."
    if route.makes == "text" and (profile.version or "").startswith("0.28."):
        return f"vLLM-Omni 0.28 cannot serve {route.path}, whatever the request holds."
    if route.is_chat and abilities.chat_obstacle:
        return abilities.chat_obstacle
    if route is EDITS and abilities.image_input == "never":
        return "This model takes no input image."
    if route is IMAGES and abilities.image_input == "needed":
        return "This model needs an input image."
    return _audio_obstacle(route, profile) if "audio" in outputs else None


def _can_make(wanted: str, outputs: tuple[str, ...], profile: EngineProfile) -> bool:
    """Returns whether the model makes this kind of output. A video model can return its frames as images."""
    return wanted in outputs or (wanted == "image" and "video" in outputs and profile.kind == "diffusion")


def _audio_obstacle(route: Route, profile: EngineProfile) -> str | None:
    if profile.kind == "autoregressive":
        only_speaks = route.is_chat and profile.abilities.outputs == ("audio",)
        return "This is a text-to-speech model." if route is AUDIO or only_speaks else None
    rate, assumed = profile.abilities.sample_rate, _ASSUMED_RATES.get(route)
    if rate and assumed not in (None, rate) and route.path != profile.main_route:
        return f"That route would label this model's {rate:,} Hz audio as {assumed:,} Hz."
    return None


def check_route(route: Route, profile: EngineProfile) -> None:
    if obstacle := route_obstacle(route, profile):
        raise BadRequestError(
            f"{route.path} does not fit this model. {obstacle} Use {profile.main_route or CHAT.path}.", param="route"
        )


def unread_inputs(route: Route, profile: EngineProfile) -> list[str]:
    """Returns the route's media fields that this model would ignore."""
    abilities = profile.abilities
    if route.form and abilities.image_input == "never":
        return list(media_in(route.body))
    if route.form and route.makes == "video":
        is_read = {"mask": abilities.takes_conditions, "video_reference": abilities.reads_video}
        return [name for name in is_read if not is_read[name]]
    return ["mask_image", "reference_image"] if route is EDITS and abilities.reads_mask is False else []


def check_inputs(route: Route, inputs: list[MediaInput], profile: EngineProfile) -> None:
    """Raises for an input that the model would ignore, and for a missing image that it needs."""
    image_input = profile.abilities.image_input
    for name in (item.field for item in inputs):
        if image_input == "never" or name in unread_inputs(route, profile):
            reason = "works from text alone, and " if image_input == "never" else ""
            raise BadRequestError(f"This model {reason}would ignore {name}. Leave it out.", param=name)
    images = [item for item in inputs if item.role in (Role.IMAGE, Role.IMAGE_OR_VIDEO)]
    if (most := profile.abilities.most_images) and len(images) > most:
        raise BadRequestError(
            f"This model reads {most} input image, and would ignore the other {len(images) - most}.",
            param=images[most].field,
        )
    if image_input == "needed" and route in _WHERE_IMAGES_GO and all(item.role is Role.AUDIO for item in inputs):
        raise BadRequestError(f"This model needs an input image. {_WHERE_IMAGES_GO[route]}")
