"""Finds the finished sentences in a text that is still being written."""

import itertools
import re

import sentencex

from omni_sm_serve.gateway.speech import splitting

# After a number, initials, an ellipsis or a quotation, only the next word shows whether the sentence has ended.
_OPEN_ENDING = re.compile(r"""(\d[.\uff0e]|\.\w\.|\.\.|…|[?!]["”»])$""")
# Half a word does not show it: "Am 3. Okt" is a date in the making.
_NUMBER_AND_WORD = re.compile(r"\d\. \w+")
_WIDE_DECIMAL_POINT = re.compile(r"\d\uff0e(?=\d)")


class SentenceBuffer:
    """Collects text, and gives up the sentences that a message has finished, all of them together.

    They are held until the next message, which may end the text or show that a full stop was none. So the cuts depend
    on the messages and not on when they come, and a text that comes in one message stays whole.
    """

    def __init__(self) -> None:
        self.text = ""
        # Where the held sentences end, or 0.
        self.held = 0
        # Whether the text ends in what could be either a sentence's end or its middle, as "3." or "no." could.
        self.may_go_on = False

    def add(self, text: str, language: str, *, at_clauses: bool = False) -> list[str]:
        """Appends the text, and returns what is to be spoken now."""
        self.text += text
        ends = _ends_in(self.text, language, at_clauses=at_clauses)
        self.may_go_on = len(self.text) in ends and _may_go_on(self.text, language)
        is_closed = self.text[-1:].isspace() and not self.may_go_on  # no later message can change the last end
        # A closing quote or a second mark may have moved the end.
        cut = next((end for end in ends if end >= self.held and not splitting.has_words(self.text[self.held : end])), 0)
        ready = []
        is_undecided = _NUMBER_AND_WORD.fullmatch(self.text, max(0, cut - 3))
        if self.held and cut and (cut < len(self.text) or is_closed) and not is_undecided:
            ready.append(self._take(cut))
            ends = [end - cut for end in ends if splitting.has_words(self.text[: max(0, end - cut)])]
        self.held = max(ends, default=0)
        if is_closed and 0 < self.held == len(self.text):
            ready.append(self.take_held())
        return ready

    def take_held(self) -> str:
        return self._take(self.held)

    def take_all(self) -> str:
        return self._take(len(self.text))

    def _take(self, length: int) -> str:
        taken, self.text, self.held = self.text[:length], self.text[length:], 0
        return taken


def _may_go_on(text: str, language: str) -> bool:
    """Returns whether the last sentence could go on. The library ends none between an abbreviation and a name."""
    ending = text.rstrip()
    return bool(_OPEN_ENDING.search(ending[-3:])) or (
        ending.endswith(".") and len(text) not in _ends_before("Lee", text, language)
    )


def _ends_before(word: str, text: str, language: str) -> set[int]:
    """Returns where the sentences end if this word comes next, so that the library judges the end of the text too."""
    parts = sentencex.segment(language, text + (word if text[-1:].isspace() else f" {word}"))[:-1]
    return {min(end, len(text)) for end in itertools.accumulate(map(len, parts))}


def _ends_in(text: str, language: str, *, at_clauses: bool) -> list[int]:
    """Returns where the sentences end, or would if another began after the text."""
    ends = _ends_before("Next", text, language) - {found.end() for found in _WIDE_DECIMAL_POINT.finditer(text)}
    if at_clauses:
        ends.update(found.end() for found in splitting.CLAUSE_END.finditer(text))
    last = max(ends, default=0)
    if len(pieces := splitting.pieces_of(text[last:], language)) > 1:  # a sentence that does not end
        ends.add(len(text) - len(pieces[-1]))
    first_word = next((index for index, char in enumerate(text) if char.isalnum()), len(text))
    return sorted(end for end in ends if end > first_word)
