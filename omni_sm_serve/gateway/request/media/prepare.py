"""Fetches and validates each input file of a request, and rewrites it in the form that the engine takes."""

import contextlib
from pathlib import Path
from urllib.parse import unquote

from omni_sm_serve.concurrency import offload, on_large_media, on_media
from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request.guards import Slot
from omni_sm_serve.gateway.request.media import images
from omni_sm_serve.gateway.request.media.fetch import Fetcher
from omni_sm_serve.gateway.request.media.locate import MediaInput, is_voice_sample
from omni_sm_serve.gateway.request.normalize import returns_images, size_in
from omni_sm_serve.protocol import limits, media
from omni_sm_serve.protocol.fields import Role, rules_of
from omni_sm_serve.protocol.routes import EDITS, Route
from omni_sm_serve.protocol.values import Blob, Fields, Upload

# vLLM's own notation for a video as a list of frames.
_FRAME_LIST = "data:video/jpeg;"
_LARGE_BYTES = 8 * limits.MIB


class MediaPreparer:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    async def prepare(
        self,
        route: Route,
        fields: Fields,
        inputs: list[MediaInput],
        local: set[str],
        profile: EngineProfile,
        reservation: ByteReservation,
    ) -> None:
        """Replaces the inputs in their slots. `local` holds the values that the guards have allowed as files."""
        abilities = profile.abilities
        wanted = _wanted_images(route, fields, profile)
        for item in inputs:
            value, data = item.slot.value, None
            is_local = isinstance(value, str) and value in local
            if abilities.outputs is None:  # an unknown engine may read what we cannot
                if not is_local and not media.is_web_url(value):
                    await on_large_media(_convert_if_image, route, item, wanted, reservation)
                continue
            if is_local and item.role in (Role.VIDEO, Role.AUDIO) and not abilities.takes_conditions:
                continue  # the engine reads those itself
            if is_local:
                path = Path(unquote(value.removeprefix("file://")) if value.startswith("file://") else value)
                data = await self._fetcher.from_disk(path, item.field, reservation)
            elif media.is_web_url(value):
                data = await self._fetcher.from_url(value, item.field, reservation)
            elif item.role is Role.VIDEO and _head_of(value).startswith(_FRAME_LIST):
                continue
            if is_inline := data is None:
                data = await on_media(_inline_bytes, item)
            assert data is not None
            in_threads = on_large_media if await on_media(_is_large, data) else on_media
            await in_threads(_prepare_input, route, item, data, wanted, reservation, is_inline=is_inline)

    async def inline_urls(self, slots: list[Slot], reservation: ByteReservation) -> None:
        """Replaces each URL that `prepare` has left by its file, so that the engine fetches nothing."""
        for slot in slots:
            if media.is_web_url(slot.value):
                data = await self._fetcher.from_url(slot.value, slot.name, reservation)
                kind = media.type_in_field(slot.name, media.sniff_type(data) or media.UNKNOWN_TYPE)
                slot.replace(await offload(len(data), media.to_data_url, data, kind))


def _wanted_images(route: Route, fields: Fields, profile: EngineProfile) -> images.Wanted:
    """Returns what the model makes use of in an image. A language model reads detail, so it gets every pixel."""
    keeps_alpha, size = profile.abilities.uses_alpha is not False, size_in(fields.get("size"))
    if profile.kind != "diffusion" and not (route.always_draws or (size and returns_images(route, fields, profile))):
        return images.Wanted(keeps_alpha)
    if size is None and route is EDITS:  # the result then gets the image's size, unless that is over the limit
        return images.Wanted(keeps_alpha, shrinks_above=profile.abilities.max_pixels)
    return images.Wanted(
        keeps_alpha,
        size or (0, 0),
        2 * limits.USEFUL_PIXELS,
        profile.abilities.image_fit,
        profile.abilities.reads_video,
        profile.abilities.takes_conditions,
    )


def _is_large(data: bytes) -> bool:
    return len(data) > _LARGE_BYTES or images.pixels_in(data) > 2 * limits.USEFUL_PIXELS


def _head_of(value: str | Blob | Upload) -> str:
    return "" if isinstance(value, Upload) else media.head_of(value)


def _convert_if_image(route: Route, item: MediaInput, wanted: images.Wanted, reservation: ByteReservation) -> None:
    """Converts the input if it is an inline image. Anything that cannot be read is left to the engine."""
    with contextlib.suppress(BadRequestError):
        if (media.sniff_type(data := _inline_bytes(item)) or "").startswith("image/"):
            converted, kind = _validate_and_convert(route, item, data, wanted)
            if converted:
                reservation.add(max(0, len(converted) - len(data)))
                item.slot.replace(_encode_input(route, item, converted, kind))


def _inline_bytes(item: MediaInput) -> bytes:
    value = item.slot.value
    return (value if isinstance(value, Upload) else media.to_upload(item.field, value)).read()


def _prepare_input(
    route: Route, item: MediaInput, data: bytes, wanted: images.Wanted, reservation: ByteReservation, *, is_inline: bool
) -> None:
    value = item.slot.value
    converted, kind = _validate_and_convert(route, item, data, wanted)
    if converted is not None:
        reservation.add(max(0, len(converted) - len(data)))
    elif is_inline and _is_well_formed(value, _head_of(value), kind, item):
        return
    item.slot.replace(_encode_input(route, item, converted or data, kind))


def _validate_and_convert(
    route: Route, item: MediaInput, data: bytes, wanted: images.Wanted
) -> tuple[bytes | None, str]:
    """Returns the converted file, or None if it needs no change, and the content type to send."""
    role, name, kind = item.role, item.field, media.sniff_type(data) or ""
    if role is Role.IMAGE_OR_VIDEO and kind.startswith(("video/", "audio/")):
        role = Role.VIDEO if kind.startswith("video/") else Role.AUDIO
    may_move = role in (Role.MASK, Role.IMAGE_OR_VIDEO) and route.makes == "video"
    if may_move and (kind.startswith("video/") or (wanted.plays_animations and images.is_animated(data))):
        role = Role.VIDEO
    if role is Role.VIDEO and route.makes == "video" and not wanted.reads_video:
        raise BadRequestError(f"This model takes an image, and would ignore the video in {name}.", param=name)
    if role not in (Role.AUDIO, Role.VIDEO):
        png = images.cleaned(data, name, wanted, is_mask=role is Role.MASK)
        return png, "image/png" if png or not kind.startswith("image/") else kind
    from omni_sm_serve.gateway.request.media import recordings  # FFmpeg takes 0.1 s and 25 MB to load

    if is_voice_sample(route, item):
        wav = recordings.storable_voice(data, name)
        recordings.check_has_sound(data, name)
        return wav, "audio/wav" if wav else kind
    if role is Role.AUDIO:
        recordings.check(data, name, "audio")
        if rules_of(name).for_cloning:
            recordings.check_has_sound(data, name)
        return None, "audio/mp4" if kind == "video/quicktime" else media.type_in_field("audio", kind) or "audio/wav"
    recordings.check(data, name, "video")
    return None, kind if kind.startswith("video/") else "video/mp4"


def _is_well_formed(value: str | Blob | Upload, head: str, kind: str, item: MediaInput) -> bool:
    """Returns whether the engine can take the value as it is written, with the content type `kind`."""
    if isinstance(value, Upload):
        return value.content_type == kind
    # The engine's decoders take neither line breaks nor missing padding, nor the URL-safe alphabet.
    prefix = "" if item.bare else f"data:{kind};base64,"
    if item.bare == head.startswith("data:") or not head.startswith(prefix):
        return False
    length = -len(prefix)
    for piece in value.pieces() if isinstance(value, Blob) else [value.encode()]:
        if any(piece.find(odd, max(0, -length)) >= 0 for odd in b" \r\n-_"):
            return False
        length += len(piece)
    return length % 4 == 0


def _encode_input(route: Route, item: MediaInput, data: bytes, kind: str) -> str | Blob | Upload:
    if isinstance(item.slot.value, Upload) or (route.form and item.field in route.form.files):
        return Upload(item.field.removesuffix("[]") + media.suffix_for(kind), kind, [data])
    return media.to_data_url(data, None if item.bare else kind)
