"""The settings of plain image requests that have passed every check. Most callers vary only prompt and seed."""

from collections.abc import Hashable

from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.kinds import Kind, kind_of
from omni_sm_serve.protocol.values import Fields

_MOST = 256


class PlainRequests:
    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def has_passed(self, fields: Fields) -> bool:
        return _settings_of(fields) in self._passed

    def note_passed(self, fields: Fields) -> None:
        if len(self._passed) >= _MOST:
            self._passed.clear()
        settings = _settings_of(fields)
        # Whether a path is allowed can change, and long texts are not worth keeping.
        if settings and len(str(settings)) < 2000 and all(kind_of(name) in (None, Kind.PROMPT) for name in fields):
            self._passed.add(settings)

    def forget(self) -> None:
        self._passed.clear()


def _settings_of(fields: Fields) -> Hashable:
    """None unless the prompt and the seed are fine, and the rest are single values."""
    rest = fields.copy()
    prompt, seed = rest.pop("prompt", None), rest.pop("seed", 0)
    if type(prompt) is not str or len(prompt) > limits.PROMPT_CHARS or type(seed) is not int or not 0 <= seed < 2**63:
        return None
    try:
        return frozenset(rest.items()), "seed" in fields
    except TypeError:
        return None
