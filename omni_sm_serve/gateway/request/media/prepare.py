"""Fetches and validates each input file of a request, and rewrites it in the form that the engine takes."""

import contextlib
from pathlib import Path
from urllib.parse import unquote

from omni_sm_serve.concurrency import on_media
from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request.media import images
from omni_sm_serve.gateway.request.media.fetch import Fetcher
from omni_sm_serve.gateway.request.media.locate import MediaInput, is_voice_sample
from omni_sm_serve.protocol import limits, media
from omni_sm_serve.protocol.fields import Role
from omni_sm_serve.protocol.routes import Route
from omni_sm_serve.protocol.values import Blob, Upload

# vLLM's own notation for a video as a list of frames.
_FRAME_LIST = "data:video/jpeg;"


class MediaPreparer:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    async def prepare(
        self,
        route: Route,
        inputs: list[MediaInput],
        local: set[str],
        abilities: Abilities,
        reservation: ByteReservation,
    ) -> None:
        """Replaces the inputs in their slots. `local` holds the values that the guards have allowed as files."""
        for item in inputs:
            value, data, stay_url = item.slot.value, None, False
            is_local = isinstance(value, str) and value in local
            if abilities.outputs is None:  # an unknown engine may read what we cannot, and fetches for itself
                if not is_local and not media.is_web_url(value):
                    await on_media(_convert_if_image, route, item, abilities, reservation)
                continue
            if is_local and item.role in (Role.VIDEO, Role.AUDIO):  # the engine reads those itself
                continue
            if is_local:
                path = Path(unquote(value.removeprefix("file://")) if value.startswith("file://") else value)
                data = await self._fetcher.from_disk(path, item.field, reservation)
            elif media.is_web_url(value):
                data = await self._fetcher.from_url(value, item.field, reservation)
                stay_url = _must_stay_url(route, item, inputs, data)
            await on_media(_prepare_input, route, item, data, abilities, reservation, stay_url=stay_url)


def _convert_if_image(route: Route, item: MediaInput, abilities: Abilities, reservation: ByteReservation) -> None:
    """Converts the input if it is an inline image. Anything that cannot be read is left to the engine."""
    with contextlib.suppress(BadRequestError):
        if (media.sniff_type(data := _inline_bytes(item)) or "").startswith("image/"):
            converted, kind = _validate_and_convert(route, item, data, abilities)
            if converted:
                reservation.add(max(0, len(converted) - len(data)))
                item.slot.replace(_encode_input(route, item, converted, kind))


def _inline_bytes(item: MediaInput) -> bytes:
    value = item.slot.value
    return (value if isinstance(value, Upload) else media.to_upload(item.field, value)).read()


def _must_stay_url(route: Route, item: MediaInput, inputs: list[MediaInput], data: bytes) -> bool:
    """Returns whether a fetched reference is too large to inline.

    A form's text part is small, and only a lone image or video can move to a file part.
    """
    if not (route.form and route.always_draws and item.field.endswith("_reference")):
        return False
    alone = item.role is not Role.AUDIO and sum(other.role is not Role.AUDIO for other in inputs) == 1
    return not alone and len(inputs) * len(data) > limits.FORM_TEXT_BYTES // 2


def _prepare_input(
    route: Route,
    item: MediaInput,
    fetched: bytes | None,
    abilities: Abilities,
    reservation: ByteReservation,
    *,
    stay_url: bool,
) -> None:
    value = item.slot.value
    head = "" if isinstance(value, Upload) else media.head_of(value)
    if item.role is Role.VIDEO and head.startswith(_FRAME_LIST):
        return
    data = _inline_bytes(item) if fetched is None else fetched
    converted, kind = _validate_and_convert(route, item, data, abilities)
    if converted is not None:
        reservation.add(max(0, len(converted) - len(data)))
    elif stay_url or (fetched is None and _is_well_formed(value, head, kind, item)):
        return
    item.slot.replace(_encode_input(route, item, converted or data, kind))


def _validate_and_convert(
    route: Route, item: MediaInput, data: bytes, abilities: Abilities
) -> tuple[bytes | None, str]:
    """Returns the converted file, or None if it needs no change, and the content type to send."""
    role, name, kind = item.role, item.field, media.sniff_type(data) or ""
    if role is Role.IMAGE_OR_VIDEO and kind.startswith(("video/", "audio/")):
        role = Role.VIDEO if kind.startswith("video/") else Role.AUDIO
    if role not in (Role.AUDIO, Role.VIDEO):
        png = images.cleaned(data, name, keep_alpha=abilities.uses_alpha is not False, is_mask=role is Role.MASK)
        return png, "image/png" if png or not kind.startswith("image/") else kind
    from omni_sm_serve.gateway.request.media import recordings  # FFmpeg takes 0.1 s and 25 MB to load

    if is_voice_sample(route, item):
        wav = recordings.storable_voice(data, name)
        return wav, "audio/wav" if wav else kind
    if role is Role.AUDIO:
        recordings.check(data, name, "audio")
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
