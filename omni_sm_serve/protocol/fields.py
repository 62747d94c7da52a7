"""Defines the one table of request fields, with every rule that the gateway has for each.

A field of a JSON route needs a row only if it has a rule, as the engine's schema lists the rest. A field of a form
always has one. Each pipeline also invents keys of its own, so a name without a row is judged by its shape.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, lru_cache
from typing import Any, Literal

from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.values import Fields, each

# The kinds of request body. `Route.body` names one. What chat reads depends on the model, so it has two more.
Body = Literal[
    "images",
    "edits",
    "video",
    "video socket",
    "audio",
    "speech",
    "speech batch",
    "voices",
    "chat",
    "chat batch",
    "omni chat",
    "diffusion chat",
]
Counted = Literal["steps", "frames", "outputs"]


class Type(Enum):
    """Says what a value must be. The values are the words of the error message."""

    WHOLE = "a whole number from 1 up"
    POSITIVE = "a number above 0"
    NUMBER = "a number"
    SEED = "a whole number that fits in 64 bits"
    TEXT = "text"
    LIST = 'a list, such as ["image"]'
    DEVICE = "cpu or cuda"


class Role(Enum):
    """Says what a field's media is used as."""

    IMAGE = auto()
    MASK = auto()
    VIDEO = auto()
    IMAGE_OR_VIDEO = auto()
    AUDIO = auto()


class Nest(Enum):
    """Says what a field holds if it is an object of more fields. Bounds and adapters are looked for in all of them."""

    UNPACKED = auto()  # the request's own fields, which the gateway moves to the top level
    REQUEST = auto()  # fields such as the request has, `model` among them
    SETTINGS = auto()  # anything else, such as a pipeline's own settings


class Kind(Enum):
    """Says what a string may make the engine read, which decides how it is guarded."""

    MODEL = auto()  # loaded as code or weights; the engine takes anything but a directory for a hub id
    PATH = auto()
    MEDIA = auto()
    PROMPT = auto()


@dataclass(frozen=True)
class Field:
    """Holds the rules for one field name, on every route that takes it."""

    # The bodies that take it, over all supported engines. It is needed for forms and media, and for `type` and
    # `at_most` to hold where no diffusion stage gets the field.
    bodies: tuple[Body, ...] = ()
    # The bodies in which it is read although the engine's schema lacks it, so that it is not reported as ignored.
    unlisted_in: tuple[Body, ...] = ()
    # Other names that callers use for it, by body.
    aliases: Mapping[Body, tuple[str, ...]] = field(default_factory=dict)
    # How it travels in a form, and whether it may come several times.
    part: Literal["text", "file", "json"] = "text"
    repeated: bool = False
    type: Type | None = None
    at_most: int | None = None
    # The most characters of text that it may hold. A prompt's limit depends on the model instead.
    max_chars: int | None = None
    is_prompt: bool = False
    # The field without which the engine does not read it.
    needs: str | None = None
    # The limit that it counts against: OMNI_SM_MAX_STEPS, OMNI_SM_MAX_FRAMES or OMNI_SM_MAX_OUTPUTS.
    counts: Counted | None = None
    media: Role | None = None
    # For media that is given as an object: the key that holds its URL.
    url_key: str | None = None
    nest: Nest | None = None
    # Whether requests that differ in it can share a batch. Prompts and media always can.
    varies_in_batch: bool = False
    # Whether it applies to a whole generation, so that a text with it is not split.
    keeps_one_piece: bool = False
    # Whether only a model that clones voices has a use for it.
    for_cloning: bool = False
    # Its entry in /openapi.json, wherever `unlisted_in` says that the engine has none.
    schema: Mapping[str, Any] | None = None


_EDITS: tuple[Body, ...] = ("edits",)
_VIDEO: tuple[Body, ...] = ("video",)
_BOTH: tuple[Body, ...] = ("edits", "video")
_VIDEO_TOO_ON_SOCKETS: tuple[Body, ...] = ("video", "video socket")
_VOICES: tuple[Body, ...] = ("voices",)
_ANY_SPEECH: tuple[Body, ...] = ("speech", "speech batch")
_SPEECH: tuple[Body, ...] = (*_ANY_SPEECH, "chat")
_OMNI_CHAT: tuple[Body, ...] = ("omni chat",)
_DIFFUSION_CHAT: tuple[Body, ...] = ("diffusion chat",)
_OPENAI_SPEECH = {"model", "input", "voice", "instructions", "response_format", "speed"}
_IMAGE_COUNTS = ("num_outputs_per_prompt", "num_images_per_prompt")


def _rows(names: str, row: Field) -> dict[str, Field]:
    return dict.fromkeys(names.split(), row)


FIELDS: dict[str, Field] = {
    # Every kind of request
    "model": Field(_BOTH, unlisted_in=_DIFFUSION_CHAT, varies_in_batch=True),
    "user": Field(_BOTH, unlisted_in=_DIFFUSION_CHAT, varies_in_batch=True),
    "lora": Field(_BOTH, part="json", varies_in_batch=True),
    "seed": Field(_BOTH, unlisted_in=("speech batch",), type=Type.SEED, varies_in_batch=True),
    "stream": Field(_EDITS, unlisted_in=("images", "diffusion chat"), schema={"type": "boolean", "default": False}),
    "return_stage_metrics": Field(_BOTH, unlisted_in=_OMNI_CHAT),
    **_rows("response_format output_format", Field(_EDITS, varies_in_batch=True)),
    "request_id": Field(varies_in_batch=True),
    "input": Field(is_prompt=True, varies_in_batch=True),
    # Objects of more fields. extra_body is an argument of OpenAI's SDK, and parameters is Hugging Face's name.
    **_rows("extra_body parameters", Field(nest=Nest.UNPACKED)),
    **_rows("session sampling_params", Field(nest=Nest.REQUEST)),
    "items": Field(nest=Nest.SETTINGS, max_chars=limits.BATCH_CHARS),
    "video_params": Field(nest=Nest.SETTINGS),
    "extra_params": Field(_VIDEO, unlisted_in=_DIFFUSION_CHAT, part="json", nest=Nest.SETTINGS),
    "extra_args": Field(unlisted_in=_DIFFUSION_CHAT, nest=Nest.SETTINGS),
    "sampling_params_list": Field(unlisted_in=_OMNI_CHAT, nest=Nest.SETTINGS),
    # Diffusion
    **_rows("prompt size", Field(_BOTH)),
    "negative_prompt": Field(_BOTH, type=Type.TEXT),
    "num_inference_steps": Field(_BOTH, type=Type.WHOLE, counts="steps"),
    **_rows("guidance_scale guidance_scale_2 true_cfg_scale", Field(_BOTH, type=Type.NUMBER)),
    "cfg_scale": Field(type=Type.NUMBER),
    "audio_length": Field(type=Type.POSITIVE),
    "audio_start": Field(needs="audio_length"),
    "n": Field(_EDITS, aliases={"images": _IMAGE_COUNTS, "edits": _IMAGE_COUNTS}, type=Type.WHOLE, counts="outputs"),
    "num_outputs_per_prompt": Field(_VIDEO, aliases={"diffusion chat": ("n",)}, type=Type.WHOLE, counts="outputs"),
    # Edits
    **_rows("image image[]", Field(_EDITS, part="file", repeated=True, media=Role.IMAGE)),
    **_rows("url url[]", Field(_EDITS, repeated=True, media=Role.IMAGE)),
    "reference_image": Field(_EDITS, part="file", media=Role.IMAGE),
    "mask_image": Field(_EDITS, part="file", media=Role.MASK),
    **_rows("layers resolution", Field(_EDITS, type=Type.WHOLE)),
    "generator_device": Field(_EDITS, type=Type.DEVICE),
    **_rows("background output_compression strength bot_task sys_type system_prompt", Field(_EDITS)),
    # Video
    **_rows("width height", Field(_VIDEO, type=Type.WHOLE)),
    "num_frames": Field(_VIDEO, type=Type.WHOLE, counts="frames"),
    "fps": Field(_VIDEO, type=Type.POSITIVE, at_most=1000),
    "flow_shift": Field(_VIDEO, type=Type.POSITIVE),
    "image_reference": Field(_VIDEO_TOO_ON_SOCKETS, part="json", media=Role.IMAGE, url_key="image_url"),
    **_rows("input_reference control_reference", Field(_VIDEO_TOO_ON_SOCKETS, part="file", media=Role.IMAGE_OR_VIDEO)),
    "input_references": Field(_VIDEO, part="file", repeated=True, media=Role.IMAGE_OR_VIDEO),
    "video_reference": Field(_VIDEO_TOO_ON_SOCKETS, part="json", media=Role.VIDEO, url_key="video_url"),
    "audio_reference": Field(_VIDEO_TOO_ON_SOCKETS, part="json", media=Role.AUDIO, url_key="audio_url"),
    "mask": Field(_VIDEO, unlisted_in=_VIDEO, part="file", media=Role.MASK, schema={"type": "string"}),
    "source_video": Field(_VIDEO, part="file", media=Role.VIDEO),
    "source_audio": Field(_VIDEO, part="file", media=Role.AUDIO),
    "timeline_guides": Field(_VIDEO, part="json"),
    "guide_files": Field(_VIDEO, part="file", repeated=True),
    **_rows("video_noise_mask audio_noise_mask", Field(_VIDEO, part="file")),
    **_rows("seconds aspect_ratio short_edge start_time_seconds quality boundary_ratio control_type", Field(_VIDEO)),
    **_rows("generate_sound sound_duration enable_frame_interpolation frame_interpolation_exp", Field(_VIDEO)),
    **_rows("frame_interpolation_scale frame_interpolation_model_path", Field(_VIDEO)),
    # Speech and voices
    "ref_audio": Field(_SPEECH, unlisted_in=_OMNI_CHAT, media=Role.AUDIO, for_cloning=True),
    "ref_audio_2": Field(_SPEECH, media=Role.AUDIO, keeps_one_piece=True),
    **_rows("max_new_tokens duration_seconds word_timestamps", Field(keeps_one_piece=True)),
    "split": Field(unlisted_in=_ANY_SPEECH, schema={"type": "boolean", "default": True}),
    "sample_rate": Field(unlisted_in=_ANY_SPEECH, schema={"type": "integer"}),
    "ref_text": Field(_VOICES, for_cloning=True, max_chars=limits.TRANSCRIPT_CHARS),
    "speaker_embedding": Field(_VOICES, for_cloning=True),
    **_rows("text instruct ambient_sound", Field(is_prompt=True)),
    "task_type": Field(max_chars=limits.LABEL_CHARS),
    "overwrite": Field(unlisted_in=_VOICES, schema={"type": "boolean", "default": False}),
    **_rows("x_vector_only_mode ref_audio_codes", Field(for_cloning=True)),
    "speaker": Field(unlisted_in=_OMNI_CHAT, max_chars=limits.LABEL_CHARS),
    "references": Field(unlisted_in=("speech",)),
    "audio_sample": Field(_VOICES, part="file", media=Role.AUDIO),
    **_rows("name consent speaker_description", Field(_VOICES, max_chars=limits.LABEL_CHARS)),
    # Chat
    "messages": Field(unlisted_in=_DIFFUSION_CHAT, is_prompt=True, varies_in_batch=True),
    **_rows("system tools documents chat_template chat_template_kwargs stop bad_words", Field(is_prompt=True)),
    "stream_options": Field(unlisted_in=_DIFFUSION_CHAT),
    "audio": Field(unlisted_in=("omni chat", "diffusion chat")),
    "modalities": Field(unlisted_in=_OMNI_CHAT, type=Type.LIST),
    **_rows("voice language", Field(unlisted_in=_OMNI_CHAT, max_chars=limits.LABEL_CHARS)),
    "instructions": Field(unlisted_in=_OMNI_CHAT, is_prompt=True),
    "additional_information": Field(unlisted_in=_OMNI_CHAT),
}

_NO_RULES = Field()
_KINDS = (
    (Kind.MODEL, re.compile(r"(^|_)(model_(path|dir|id)|checkpoint|ckpt|repo(_id)?)$")),
    (Kind.PATH, re.compile(r"(^|_)((path|dir|file)s?|input_json)$")),
    (Kind.MEDIA, re.compile(r"(^|_)(ur[li]|image|video|audio|audio_sample|reference|mask|wav)s?(_\d+)?$")),
    (Kind.PROMPT, re.compile(r"(^|_)prompt(_\d+)?$")),
)
_COUNTS: dict[Counted, re.Pattern[str]] = {
    "steps": re.compile(r"(num_)?(inference_|sampling_|time)?steps?|\w*_inference_steps(_\w+)?|sigmas"),
    "frames": re.compile(r"frame_num|video_length"),
    "outputs": re.compile(r"num_(images|videos|waveforms)_per_prompt"),
}


def rules_of(name: str) -> Field:
    return FIELDS.get(name, _NO_RULES)


def names_where(test: Callable[[Field], object]) -> tuple[str, ...]:
    return tuple(name for name, row in FIELDS.items() if test(row))


CONTAINERS = names_where(lambda row: row.nest is Nest.UNPACKED)
NESTS = names_where(lambda row: row.nest)


@cache
def media_in(body: Body | None) -> dict[str, Role]:
    return {name: row.media for name, row in FIELDS.items() if row.media and body in row.bodies}


@cache
def unlisted_in(body: Body | None) -> frozenset[str]:
    return frozenset(names_where(lambda row: body in row.unlisted_in))


@cache
def aliases_in(body: Body | None) -> dict[str, str]:
    """Maps each other name that callers use in this body to the engine's."""
    return {alias: name for name, row in FIELDS.items() if body and body in row.aliases for alias in row.aliases[body]}


def kind_of(name: str) -> Kind | None:
    """Returns what the field may make the engine read, from its row or else from the end of its name."""
    return _kind_of(name[-64:])


@lru_cache(maxsize=1024)
def _kind_of(name: str) -> Kind | None:
    if rules_of(name).media:
        return Kind.MEDIA
    name = name.lower().removesuffix("[]")
    return next((kind for kind, pattern in _KINDS if pattern.search(name)), None)


def counted_by(name: str) -> Counted | None:
    """Returns the limit that the field counts against, from its row or else from its name."""
    return _counted_by(name[:64])


@lru_cache(maxsize=1024)
def _counted_by(name: str) -> Counted | None:
    return rules_of(name).counts or next((what for what, pattern in _COUNTS.items() if pattern.fullmatch(name)), None)


def asks_for_stream(fields: Fields) -> bool:
    return str(fields.get("stream")).lower() in ("true", "1") or bool(fields.get("stream_format"))


def expects_streamed_pcm(fields: Fields) -> bool:
    """Returns whether this is a request of OpenAI's for raw samples, which OpenAI sends as they are made.

    Pipecat asks for no stream, and gives up after 3 s of silence. A field that OpenAI lacks may need a whole reply.
    """
    return fields.get("response_format") == "pcm" and fields.keys() <= _OPENAI_SPEECH


def nested_values(holder: Fields) -> Iterator[tuple[str, Any]]:
    """Yields each value of the fields that hold more fields, with that field's name."""
    return ((name, inner) for name in NESTS if name in holder for inner in each(holder[name]))


def holders(fields: Fields) -> Iterator[Fields]:
    """Yields the body, and each object in it that holds more fields."""
    yield fields
    for _, inner in nested_values(fields):
        if isinstance(inner, dict):
            yield from holders(inner)
