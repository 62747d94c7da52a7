"""Converts between a form's parts and fields, and lays the fields out as the engine's form routes read them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from omni_sm_serve.engine_info import EngineProfile
from omni_sm_serve.errors import BadRequestError, TooLargeError, quoted
from omni_sm_serve.plugin_api import STAGES_SWITCH
from omni_sm_serve.protocol import jsoncodec, limits, media
from omni_sm_serve.protocol.fields import FIELDS
from omni_sm_serve.protocol.multipart import Part, check_part_count
from omni_sm_serve.protocol.routes import Form
from omni_sm_serve.protocol.values import Blob, Fields, Repeated, Upload, each

_NESTED_NAME = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\]){1,16})")
_STACK_COLUMN = re.compile(r"lora\[\]\[(\w+)\]")
_EXTRA_BODY = re.compile(r"^extra_body\[(\w+)\]")
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d{0,18})(\.\d{1,20})?([eE][+-]?\d{1,2})?", re.ASCII)
_REFERENCES = {name: row.url_key for name, row in FIELDS.items() if row.url_key}


def collect(parts: Iterable[Part], form: Form) -> Fields:
    """Turns parts into fields, reading `lora[name]` and `input_references[]` as OpenAI's SDK means them."""
    fields: Fields = {}
    stacked: dict[str, list[str]] = {}
    for name, value in parts:
        name = _EXTRA_BODY.sub(r"\1", name)
        nested = None if form.knows(name) else _NESTED_NAME.fullmatch(name)
        if not nested or not form.knows(nested[1]):
            _add(fields, name, value)
        elif nested[2] == "[]" and nested[1] in form.repeated:
            _add(fields, nested[1], value)
        elif isinstance(value, Upload):
            raise BadRequestError(f"{quoted(name)} cannot be a file.", param=nested[1])
        elif column := _STACK_COLUMN.fullmatch(name):
            stacked.setdefault(column[1], []).append(value)
        else:
            # The notation loses types, and nothing in the engine restores those of extra_params.
            typed = nested[1] == "extra_params" and _JSON_SCALAR.fullmatch(value)
            keys = [nested[1], *nested[2][1:-1].split("][")]
            _nest(fields, keys, jsoncodec.decode(value.encode()) if typed else value, name)
    for member in _members(stacked):
        _nest(fields, ["lora", ""], member, "lora[]")
    return fields


def _members(columns: dict[str, list[str]]) -> list[Fields]:
    """Returns the adapters of a stack from its columns, as OpenAI's SDK sends all names and then all scales."""
    if len({len(values) for values in columns.values()}) > 1:
        raise BadRequestError(
            "In a form, lora[][...] does not show which adapter a key belongs to. Give each the same keys, or send "
            "lora as JSON text.",
            param="lora",
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _add(fields: Fields, name: str, value: Any) -> None:
    if name not in fields:
        fields[name] = value
    elif isinstance(fields[name], Repeated):
        fields[name].append(value)
    else:
        fields[name] = Repeated([fields[name], value])


def _nest(target: Any, keys: list[str], value: Any, name: str) -> None:
    """Stores the value in `target` at the path `keys`. An empty key stands for a list."""
    key, *rest = keys
    inner = value if not rest else {} if rest[0] else []
    if key and isinstance(target, dict) and (rest or target.get(key, value) == value):
        inner = target.setdefault(key, inner)
    elif not key and isinstance(target, list) and not isinstance(target, Repeated):
        # `a[][b]` goes on filling the last item until one of its keys comes again.
        if not (rest and target) or (isinstance(target[-1], dict) and len(rest) == 1 and rest[0] in target[-1]):
            target.append(inner)
        inner = target[-1]
    else:
        raise BadRequestError(f"{quoted(name)} contradicts an earlier field of the form.")
    if rest:
        _nest(inner, rest, value, name)


def normalize(fields: Fields, form: Form) -> None:
    """Gives every value the engine's name and its real structure, so that each later rule needs one spelling."""
    for name in [name for name, value in fields.items() if value is None or (value == "" and name in form.files)]:
        del fields[name]
    if form.knows("mask_image"):
        for name in fields.keys() & {"image", "images", "mask", "mask_image"}:
            if any(isinstance(item, dict) and item.get("file_id") for item in each(fields[name])):
                raise BadRequestError(
                    f"{name} has a file_id, but no files are kept here. Give image_url, as a URL or a data URL.",
                    param=name,
                )
        _rename(fields, "mask", "mask_image")
        _rename(fields, "images", "image")
        for name in fields.keys() & {"image", "mask_image"}:  # OpenAI's JSON has {"image_url": URL} for each file
            files = [item.get("image_url", item) if isinstance(item, dict) else item for item in each(fields[name])]
            files = [item.get("url", item) if isinstance(item, dict) else item for item in files]
            fields[name] = type(fields[name])(files) if isinstance(fields[name], list) else files[0]
    if form.knows("input_reference"):
        for name, key in _REFERENCES.items():
            if isinstance(reference := fields.get("input_reference"), dict) and key in reference:
                _rename(fields, "input_reference", name)
    for name in form.json.intersection(fields):
        value = fields[name]
        if name in _REFERENCES and any(isinstance(item, Upload) for item in each(value)):
            references = [reference for item in each(value) for reference in each(_parse(name, _as_data_url(item)))]
            fields[name] = references if len(references) > 1 else references[0]
        elif isinstance(value, Repeated):
            fields[name] = Repeated(_parse(name, item) for item in value)
        else:
            fields[name] = _parse(name, value)
    for name in form.text.intersection(fields) - form.repeated:  # so that the guards see what the engine will
        if not isinstance(fields[name], (str, Blob, Upload, Repeated)):
            fields[name] = _text(name, fields[name])
    for name in form.repeated:
        if name in fields and f"{name}[]" in fields:  # the engine would read only one of the two
            fields[name] = Repeated(each(fields[name]) + each(fields.pop(f"{name}[]")))


def _rename(fields: Fields, old: str, new: str) -> None:
    if old in fields and new in fields:
        raise BadRequestError(f"Send {old} or {new}, not both.", param=old)
    if old in fields:
        fields[new] = fields.pop(old)


def _as_data_url(value: Any) -> Any:
    """Returns a file part as a data URL, for the fields in which the engine takes only that."""
    if not isinstance(value, Upload):
        return value
    data = value.read()
    return media.to_data_url(data, media.sniff_type(data) or media.UNKNOWN_TYPE)


def _parse(name: str, value: Any) -> Any:
    if isinstance(value, Upload):
        raise BadRequestError(f"{name} takes JSON text, not a file.", param=name)
    # A bare word is an adapter's name, or a reference's URL. All other text is JSON, which the guards must see.
    if isinstance(value, str) and value:
        bare = name != "extra_params" and value != "null" and not value[:256].lstrip().startswith(("{", "[", '"'))
        value = value if bare else jsoncodec.decode(value.encode(), name)
    if name in _REFERENCES:
        wrapped = [{_REFERENCES[name]: v} if isinstance(v, str | Blob) and v else v for v in each(value)]
        return wrapped if isinstance(value, list) else next(iter(wrapped), None)
    if name == "extra_params" and value not in (None, "") and not isinstance(value, dict):
        raise BadRequestError("extra_params must be a JSON object.", param=name)
    return value


def to_parts(fields: Fields, form: Form, profile: EngineProfile | None = None) -> list[Part]:
    """Returns the parts of the form that the engine gets. Media that is too long for a text part becomes a file."""
    fields, profile = dict(fields), profile or EngineProfile()
    if form.knows("input_reference"):
        _move_lone_image(fields, profile)
        _move_large_references(fields, profile.mixed_references)
    if form.knows("url"):
        _sort_edit_images(fields)
    for name in _REFERENCES.keys() & fields.keys() if profile.takes_large_parts else ():
        values = fields[name] if isinstance(fields[name], Repeated) else [fields[name]]
        fields[name] = Repeated(_LongText(b"".join(jsoncodec.encode(value)).decode()) for value in values if value)
    parts = list(_parts(fields, form))
    check_part_count(len(parts))
    return parts


class _LongText(str):
    """Marks a text that the engine takes at any length."""


def _parts(fields: Fields, form: Form) -> Iterator[Part]:
    for name, value in fields.items():
        several = isinstance(value, Repeated) or name in form.repeated
        for item in each(value) if several else [value]:
            if isinstance(item, Upload):
                yield name, item
            elif item is not None:
                yield name, _file(name, item) if name in form.files else _text(name, item)


def _file(name: str, value: Any) -> Upload:
    if name.endswith("_noise_mask") and isinstance(value, list | dict):
        return Upload(f"{name}.json", "application/json", jsoncodec.encode(value))
    if media.is_inline(value):
        return media.to_upload(name, value)
    raise BadRequestError(f"{name} must hold one file: a data URL, base64 or a URL.", param=name)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, _LongText) and _too_long(value):
        raise TooLargeError(
            f"{quoted(name)} is over the engine's limit of 1 MiB for a text field, which holds about 768 KiB of "
            f"media, be it inline or from a URL. Send less, or set {STAGES_SWITCH}=true for the engine to lift that.",
            param=name,
        )
    if isinstance(value, Blob):
        return b"".join(value.pieces()).decode()
    return value if isinstance(value, str) else b"".join(jsoncodec.encode(value)).decode()


def _too_long(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) > limits.FORM_TEXT_BYTES or len(value.encode()) > limits.FORM_TEXT_BYTES
    chunks = [value.text] if isinstance(value, Blob) else jsoncodec.encode(value)
    return sum(map(len, chunks)) > limits.FORM_TEXT_BYTES


def _move_lone_image(fields: Fields, profile: EngineProfile) -> None:
    """Moves a single image to `input_reference`, where the engine would read all of `input_references` as video."""
    files, abilities = each(fields.get("input_references")), profile.abilities
    is_misread = abilities.outputs and not (profile.mixed_references or abilities.takes_conditions)
    if is_misread and len(files) == 1 and "input_reference" not in fields:
        file = files[0] if isinstance(files[0], Upload) else _file("input_references", files[0])
        if (file.content_type or "").startswith("image/"):
            del fields["input_references"]
            fields["input_reference"] = file


def _move_large_references(fields: Fields, mixed_references: bool) -> None:
    """Moves inline references to the file fields if one of them is too long for a text part.

    The engine refuses file fields beside image and video references, so either all of those move or none does.
    """
    names = [name for name in ("image_reference", "video_reference") if fields.get(name)]
    if mixed_references and fields.get("audio_reference"):
        names.append("audio_reference")
    if not any(_too_long(fields[name]) for name in names) or fields.keys() & {"input_reference", "input_references"}:
        return
    urls: list[tuple[str, Any]] = [
        (name, item.get(_REFERENCES[name]) if isinstance(item, dict) else None)
        for name in names
        for item in each(fields[name])
    ]
    single = len(urls) == 1 and names != ["audio_reference"]
    # Unless the model takes mixed references, the engine reads all of input_references as video.
    if all(media.is_inline(url) for _, url in urls) and (single or mixed_references or names == ["video_reference"]):
        for name in names:
            del fields[name]
        fields["input_reference" if single else "input_references"] = Repeated(media.to_upload(*url) for url in urls)


def _sort_edit_images(fields: Fields) -> None:
    """Makes all images files, in their order, if one in `url` cannot be text. The engine reads `image`, then `url`."""
    urls = [item for name in ("url", "url[]") for item in each(fields.get(name))]
    if any(isinstance(item, Upload) or _too_long(item) for item in urls):
        files = [item for name in ("image", "image[]") for item in each(fields.pop(name, None))]
        for name in ("url", "url[]"):
            fields.pop(name, None)
        fields["image"] = files + urls
