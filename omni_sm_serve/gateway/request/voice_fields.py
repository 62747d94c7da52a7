"""A request's clip or embedding decides the voice. OpenAI's clients must send a `voice` too, which misleads."""

from collections.abc import Iterator

from omni_sm_serve.gateway.request.guards import Slot
from omni_sm_serve.protocol.routes import SPEECH_BATCH, Route
from omni_sm_serve.protocol.values import Fields, each

_LABELS = ("voice", "speaker")
_TASKS_WITHOUT_CLIP = ("CustomVoice", "VoiceDesign")


def without_needless_labels(route: Route, fields: Fields) -> Fields:
    """For one request, a socket's `session.config`, or a batch, whose items inherit what they do not set."""
    if route is not SPEECH_BATCH:
        return _unlabelled(fields) if _clones(fields) or fields.get("speaker_embedding") else fields
    items = fields.get("items")
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return fields  # for the engine to refuse
    labels = {name: fields[name] for name in _LABELS if name in fields}
    return _unlabelled(fields) | {"items": [_item(item, fields, labels) for item in items]}


def labels_in(fields: Fields) -> Iterator[Slot]:
    """Each name of a voice, also in a batch's items and as OpenAI's {"id": NAME}."""
    for holder in (fields, *(item for item in each(fields.get("items")) if isinstance(item, dict))):
        for name in _LABELS:
            slot = Slot(holder[name], "id", name) if isinstance(holder.get(name), dict) else Slot(holder, name, name)
            if isinstance(slot.holder.get(slot.index), str):
                yield slot


def _item(item: Fields, batch: Fields, labels: Fields) -> Fields:
    own = {name: value for name, value in item.items() if value is not None}
    if _clones(batch | own):
        return _unlabelled(own)
    return own if own.keys() & set(_LABELS) else own | labels


def _clones(fields: Fields) -> bool:
    return bool(fields.get("ref_audio")) and fields.get("task_type") not in _TASKS_WITHOUT_CLIP


def _unlabelled(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name not in _LABELS}
