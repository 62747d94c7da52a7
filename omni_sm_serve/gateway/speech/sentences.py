"""Finds the finished sentences in a text that is still being written."""

import itertools

import sentencex

from omni_sm_serve.gateway.speech import splitting


class SentenceBuffer:
    """Collects text, and gives up the sentences that a message has finished, all of them together.

    They are held until the next message, which may end the text or show that a full stop was none. So the cuts depend
    on the messages and not on when they come, and a text that comes in one message stays whole.
    """

    def __init__(self) -> None:
        self.text = ""
        # Where the held sentences end, or 0.
        self.held = 0

    def add(self, text: str, language: str, *, at_clauses: bool = False) -> list[str]:
        """Appends the text, and returns what is to be spoken now."""
        self.text += text
        ends = _ends_in(self.text, language, at_clauses=at_clauses)
        # A closing quote or a second mark may have moved the end.
        cut = next((end for end in ends if end >= self.held and not splitting.has_words(self.text[self.held : end])), 0)
        ready = []
        if self.held and cut and (cut < len(self.text) or self.text[-1].isspace()):
            ready.append(self._take(cut))
            ends = [end - cut for end in ends if splitting.has_words(self.text[: max(0, end - cut)])]
        self.held = max(ends, default=0)
        if self.held == len(self.text) and self.text[-1:].isspace():  # no later message can change this
            ready.append(self.take_held())
        return ready

    @property
    def may_be_in_a_number(self) -> bool:
        return self.text[-2:-1].isdigit() and self.text[-1] == "."

    def take_held(self) -> str:
        return self._take(self.held)

    def take_all(self) -> str:
        return self._take(len(self.text))

    def _take(self, length: int) -> str:
        taken, self.text, self.held = self.text[:length], self.text[length:], 0
        return taken


def _ends_in(text: str, language: str, *, at_clauses: bool) -> list[int]:
    """Returns where the sentences end. A name is added, so that the library judges the end of the text too."""
    parts = sentencex.segment(language, text + ("Lee" if text[-1:].isspace() else " Lee"))[:-1]
    ends = {min(end, len(text)) for end in itertools.accumulate(map(len, parts))}
    if at_clauses:
        ends.update(found.end() for found in splitting.CLAUSE_END.finditer(text))
    last = max(ends, default=0)
    if len(pieces := splitting.pieces_of(text[last:], language)) > 1:  # a sentence that does not end
        ends.add(len(text) - len(pieces[-1]))
    first_word = next((index for index, char in enumerate(text) if char.isalnum()), len(text))
    return sorted(end for end in ends if end > first_word)
