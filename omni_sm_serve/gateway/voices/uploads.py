"""Holds the rule for uploading a voice whose name exists: other content needs `overwrite=true`."""

import hashlib

from pydantic import TypeAdapter, ValidationError

from omni_sm_serve.concurrency import offload
from omni_sm_serve.errors import BadRequestError, ConflictError, quoted
from omni_sm_serve.gateway.request import forms
from omni_sm_serve.gateway.request.call import CheckedRequest
from omni_sm_serve.protocol.values import Fields, Upload

_CONTENT = ("consent", "ref_text", "speaker_description", "speaker_embedding", "audio_sample")


def take_overwrite(checked: CheckedRequest) -> bool:
    """Removes the field `overwrite`, and returns its value. The query and the custom attributes may hold it too."""
    call = checked.call
    elsewhere = call.parameter("overwrite") or dict(call.attributes.others).get("overwrite", "false")
    try:
        return TypeAdapter(bool).validate_python(checked.fields.pop("overwrite", None) or elsewhere)
    except ValidationError:
        raise BadRequestError("overwrite takes true or false.", param="overwrite") from None


async def parts_of(checked: CheckedRequest, size: int) -> dict[str, str | Upload]:
    assert checked.call.route.form
    return dict(await offload(size, forms.to_parts, checked.fields, checked.call.route.form))


async def identify(checked: CheckedRequest, size: int) -> tuple[str, bytes]:
    """Returns an upload's name, and a hash of its content."""
    parts = await parts_of(checked, size)
    return str(parts.get("name", "")), await offload(size, _digest, parts)


def _digest(parts: dict[str, str | Upload]) -> bytes:
    values = (parts.get(field, "") for field in _CONTENT)
    pieces = (value.read() if isinstance(value, Upload) else value.strip().encode() for value in values)
    return b"".join(hashlib.sha256(piece).digest() for piece in pieces)


def with_openai_fields(reply: Fields) -> Fields:
    """Returns the reply to an upload with the fields that OpenAI's SDK reads. A voice's id is its name."""
    voice = reply.get("voice", {})
    name = voice.get("name")
    return reply | {"object": "audio.voice", "id": name, "name": name, "created_at": voice.get("created_at")}


def name_is_taken(name: str) -> ConflictError:
    return ConflictError(
        f"The voice {quoted(name)} exists, and this is not known to be the same upload. Choose another name, or send "
        "overwrite=true.",
        param="name",
    )
