"""Lays out the references, source video and mask of a request to a model that takes them all, as VACE does.

The engine takes no mask and refuses images beside a video. So all go as `input_references`, which it leaves as files,
and `extra_params` tells the plugin what each is.
"""

from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.request import bounds
from omni_sm_serve.gateway.request.media.locate import MediaInput
from omni_sm_serve.plugin_api import INPUT_ROLES
from omni_sm_serve.protocol import media
from omni_sm_serve.protocol.values import Fields, Repeated, Upload

FIELDS = ("input_reference", "input_references", "image_reference", "video_reference", "mask")
_WHAT_GOES_WHERE = "It takes images as references, one video as the source, and an image or a video as mask."


def lay_out(fields: Fields, inputs: list[MediaInput], abilities: Abilities, own: Fields) -> None:
    """Rewrites the fields in place. The length and frame rate are the source's, unless the caller's `own` set them."""
    files = [value if isinstance(value := it.slot.value, Upload) else media.to_upload(it.field, value) for it in inputs]
    roles = [_role_of(item, file) for item, file in zip(inputs, files, strict=True)]
    if roles.count("source") > 1 or roles.count("mask") > 1:
        raise BadRequestError(f"This model takes one source video and one mask at most. {_WHAT_GOES_WHERE}")
    if "mask" in roles and "source" not in roles:
        raise BadRequestError("A mask needs a source video. Send that in video_reference.", param="mask")
    if "source" in roles:
        from omni_sm_serve.gateway.request.media import recordings  # FFmpeg takes 0.1 s and 25 MB to load

        index = roles.index("source")
        frames, rate = recordings.length_of(files[index].read(), inputs[index].field, abilities.usual_frames or 1)
        fields["fps"], fields["seconds"] = own.get("fps") or str(rate), own.get("seconds")
        fields["num_frames"] = own.get("num_frames") or (None if own.get("seconds") else str(frames))
        bounds.set_video_length(fields, abilities)
    for name in FIELDS:
        fields.pop(name, None)
    fields["input_references"] = Repeated(files)
    more = fields.get("extra_params") or {}
    fields["extra_params"] = (more[-1] if isinstance(more, Repeated) else more) | {INPUT_ROLES: roles}


def _role_of(item: MediaInput, file: Upload) -> str:
    kind = (file.content_type or "").partition("/")[0]
    if item.field not in FIELDS or kind not in ("image", "video"):
        raise BadRequestError(f"This model would ignore {item.field}. {_WHAT_GOES_WHERE}", param=item.field)
    return "mask" if item.field == "mask" else "source" if kind == "video" else "reference"
