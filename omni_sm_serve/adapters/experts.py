"""Reads from a name which of a model's two experts an adapter is for. Where that is in doubt, it reads none."""

import re
from typing import Literal

from omni_sm_serve.models import families

# Wan 2.2 has one denoiser for the steps with high noise, and a second for the rest.
Expert = Literal["high", "low"]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


_MODEL = "|".join(_words(tag) for family in families() for tag in family.file_name_tags)
_TRAINING = r"(?:fp|bf|r|rank|dim|e|ep|epoch|step|v) \d+|\d+ steps?|lo ?ra|model|expert"
# What else can be high or low.
_SUBJECTS = (
    r"poly|res|resolution|quality|detail|fidelity|key|angle|light|contrast|saturation|speed|motion|fps|cfg|vram|"
    r"rank(?! \d)|fashion|fantasy|heels?|tech|school|five|jump|kick|rise|cut|waist|tide|gravity"
)
_LEVEL = rf"\b(high|low)\b(?! (?:{_SUBJECTS})\b)"
_BOTH = re.compile(r"\b(high (noise )?(and )?low|low (noise )?(and )?high)\b")
_NOISE = r"\b(high|low|hi|lo) ?noise\b"
_BESIDE_MODEL = rf"\b(?:{_MODEL})(?: \d+)* {_LEVEL}|{_LEVEL} (?:{_MODEL})\b"
_BEFORE_DETAIL = rf"{_LEVEL} (?:{_TRAINING})\b"
_AT_THE_END = r"\b(high|low)(?: v)?(?: \d+)*$"
_SHORT = r"\b(hn|ln)\b"
_LETTER = r"\b(h|l)(?: [ev] \d+)*$"
_IN_CAPITALS = rf"(?<=[^A-Za-z])(HIGH|LOW)(?![A-Za-z])(?!(?i:[\W_]+(?:{_SUBJECTS})(?![a-z])))"


def _named(pattern: str, text: str) -> list[Expert]:
    return ["high" if found[found.lastindex or 0][0] in "hH" else "low" for found in re.finditer(pattern, text)]


def _decided(words: str, hinted: list[Expert]) -> Expert | None:
    """Returns the expert that stands before `noise`, or else the hinted one if no word may mean the other."""
    experts = set(_named(_NOISE, words) or (hinted and hinted + _named(f"{_LEVEL}|{_SHORT}|{_LETTER}", words)))
    return experts.pop() if len(experts) == 1 and not _BOTH.search(words) else None


def expert_of_folder(name: str) -> Expert | None:
    """Returns the expert of `ink_low_noise` or `wan22_low_drift`. A folder's name is often a description."""
    return _decided(words := _words(name), _named(_BESIDE_MODEL, words))


def expert_of_file(name: str) -> Expert | None:
    """Returns the expert of a folder's name, or of one such as `ink-low-v2`, `ink_low_fp16_final` or `ink_LOW_x`."""
    words, hints = _words(name), "|".join((_BESIDE_MODEL, _BEFORE_DETAIL, _AT_THE_END, _SHORT))
    return _decided(words, _named(hints, words) + _named(_IN_CAPITALS, name))


def expert_in_pair(name: str) -> Expert | None:
    """Returns the expert of one of two files, where any `high` or `low` counts, and so does a lone `H` or `L`."""
    experts = _named(r"\b(high|low)\b", _words(name)) or _named(r"\b(h|l)\b", _words(name))
    return expert_of_file(name) or (experts[-1] if experts else None)


def no_expert() -> ValueError:
    return ValueError(
        "the model has two experts, and its name does not say which one it is for; put high_noise or low_noise in the "
        "name of the file, or of its folder, or put both experts' files in one folder"
    )
