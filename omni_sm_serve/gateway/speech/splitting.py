"""Splits a long text at its sentences, into pieces that a speech model can speak whole."""

import itertools
import re
import unicodedata

import sentencex

# Lengths are in Latin letters, of which a voice speaks about 15 a second. A text up to this long stays one piece.
LONGEST_WHOLE = 400
_PIECE = 200
CLAUSE_END = re.compile(r"[,;:\u2014]\s+|[\uff0c\u3001\uff1b\uff1a]|\n\s*")
# Where a sentence that is too long may be cut, from the best place to the worst.
_CUTS = (CLAUSE_END, re.compile(r"\s+"))
_SPEAKER_TAG = re.compile(r"\[S\d\]")


def length_of(text: str) -> int:
    """Returns about how long the text takes to say. A Chinese, Japanese or Korean character counts as three letters."""
    return len(text) if text.isascii() else sum(3 if unicodedata.east_asian_width(char) == "W" else 1 for char in text)


def pieces_of(text: str, language: str = "en") -> list[str]:
    """Returns pieces that join to the text. `language` is a code, by which abbreviations are told from full stops."""
    if length_of(text) <= LONGEST_WHOLE:
        return [text]
    pieces: list[list[str]] = [[]]
    length, is_spoken = 0, False
    for part in (part for sentence in sentencex.segment(language, text) for part in _short_parts(sentence)):
        if is_spoken and has_words(part) and length + length_of(part) > _PIECE:
            pieces.append([])
            length = 0
        pieces[-1].append(part)
        length, is_spoken = length + length_of(part), is_spoken or has_words(part)
    return list(map("".join, pieces))


def halves_of(text: str) -> list[str]:
    """Returns the text in two parts, cut at the best place near its middle, or as one if it cannot be cut."""
    middle = len(text) // 2
    sentence_ends = list(itertools.accumulate(map(len, sentencex.segment("en", text))))
    for places in (sentence_ends, *([found.end() for found in cut.finditer(text)] for cut in _CUTS), [middle]):
        near = [place for place in places if abs(place - middle) <= middle * 0.6]
        at = min(near, key=lambda place: abs(place - middle), default=0)
        if has_words(text[:at]) and has_words(text[at:]):
            return [text[:at], text[at:]]
    return [text]


def _short_parts(sentence: str) -> list[str]:
    if length_of(sentence) <= LONGEST_WHOLE or len(halves := halves_of(sentence)) == 1:
        return [sentence]
    return [part for half in halves for part in _short_parts(half)]


def has_speaker_tag(text: str) -> bool:
    return bool(_SPEAKER_TAG.search(text))


def has_words(text: str) -> bool:
    """Returns whether there is anything to say. A model refuses, or makes up, speech for a piece without."""
    return any(map(str.isalnum, text))
