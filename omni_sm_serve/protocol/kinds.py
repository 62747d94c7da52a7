"""What a field holds, judged by its name."""

import re
from enum import Enum, auto
from functools import lru_cache


class Kind(Enum):
    MODEL = auto()  # loaded as code or weights; the engine takes anything but a directory for a hub id
    PATH = auto()
    MEDIA = auto()
    PROMPT = auto()


# Each pipeline invents its own keys, so they are recognised by their form and not from a list.
_KINDS = (
    (Kind.MODEL, re.compile(r"(^|_)(model_(path|dir|id)|checkpoint|ckpt|repo(_id)?)$")),
    (Kind.PATH, re.compile(r"(^|_)((path|dir|file)s?|input_json)$")),
    (Kind.MEDIA, re.compile(r"(^|_)(ur[li]|image|video|audio|audio_sample|reference|mask|wav)s?(_\d+)?$")),
    (Kind.PROMPT, re.compile(r"(^|_)prompt(_\d+)?$")),
)


@lru_cache(maxsize=1024)
def _kind_of(key: str) -> Kind | None:
    key = key.lower().removesuffix("[]")
    return next((kind for kind, pattern in _KINDS if pattern.search(key)), None)


def kind_of(key: str) -> Kind | None:
    return _kind_of(key[-64:])


# An argument of OpenAI's SDK that was copied into the body, and Hugging Face's name for the settings.
CONTAINERS = ("extra_body", "parameters")
