"""Reads `language` as a code or an English name, and writes it as the model wants it.

Some models put any text that they get there into their prompt, so that a misspelling changes their speech.
"""

import functools
import re
from typing import NamedTuple

from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.errors import BadRequestError, quoted

_LEFT_TO_THE_MODEL = ("", "auto", "none")
# The usual names of languages that ISO 639 calls otherwise, or does not count as living.
_NAMES = {"el": "Greek", "yue": "Cantonese", "tok": "Toki Pona"}
_ALIASES = {
    "cmn": "zh", "mandarin": "zh", "mandarin chinese": "zh", "farsi": "fa", "dhivehi": "dv", "punjabi": "pa",
    "pashto": "ps", "kyrgyz": "ky", "uyghur": "ug",
}  # fmt: skip
_TAG = re.compile(r"([a-z]{2,3})([-_][a-z0-9]{2,8})+")


class Language(NamedTuple):
    # Of two letters where ISO 639 has one, and otherwise of three.
    code: str
    name: str


def for_model(given: str, abilities: Abilities) -> str | None:
    """Returns what the model takes for this language, or None if it is to choose. Raises if there is no such one."""
    text = given.strip().lower()
    if text in _LEFT_TO_THE_MODEL:
        return None
    if text in abilities.dialects:
        return text
    if not (language := find(text)):
        raise BadRequestError(
            f"{quoted(given, 40)} is not a known language. Send a code such as en or en-US, or a name such as English.",
            param="language",
        )
    if abilities.language_codes is None:
        return language.name
    return dict(abilities.language_codes).get(language.code, language.code)


def find(text: str) -> Language | None:
    text = text.strip().lower()
    return table().get(text) or (table().get(tag[1]) if (tag := _TAG.fullmatch(text)) else None)


@functools.cache
def table() -> dict[str, Language]:
    """Returns the languages that are spoken today, by each of their codes and names in lower case."""
    import pycountry  # its tables take 0.1 s to load

    by_name: dict[str, Language] = {}
    by_code: dict[str, Language] = {}
    # Those with a short code come last, so that they win a name that several have.
    for entry in sorted(pycountry.languages, key=lambda entry: hasattr(entry, "alpha_2")):
        code = getattr(entry, "alpha_2", entry.alpha_3)
        if entry.type == "L" or len(code) == 2 or code in _NAMES:
            language = Language(code, _NAMES.get(code) or entry.name.partition(" (")[0])
            by_name[language.name.lower()] = language
            by_code |= dict.fromkeys((code, entry.alpha_3, getattr(entry, "bibliographic", code)), language)
    return by_name | by_code | {alias: by_code[code] for alias, code in _ALIASES.items()}
