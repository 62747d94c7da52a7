"""Decides which of the engine's lines are relayed, as it prints dozens for each request that goes well."""

import re
import time
from collections.abc import Mapping

from omni_sm_serve.engine.causes import PREFIXES

LEVEL_SETTING = "VLLM_LOGGING_LEVEL"
REPEAT_SECONDS = 600.0
_MOST_REMEMBERED = 1000
_TABLES = "[stats.py:"
_PROGRESS_BAR = re.compile(r"\d%\|.*\| *\d+/\d+ \[")


class LogFilter:
    """Hides the tables of timings, and once the server is ready, INFO lines, progress bars and repeated warnings.

    It hides nothing from a user who has chosen a level. The engine's own switches would not do: its level cannot change
    after start-up, and --disable-log-stats takes its metrics away too.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._is_on = not environ.get(LEVEL_SETTING)
        self._is_ready = False
        self._warned_at: dict[str, float] = {}
        # How the last warning that was shown began. Any further lines of its message begin alike.
        self._last_start = ""

    def note_ready(self) -> None:
        self._is_ready = True

    def hides(self, line: str) -> bool:
        if not self._is_on or not (prefixes := PREFIXES.match(line)):
            return False
        level, text = prefixes["level"], line[prefixes.end() :]
        if level == "WARNING":
            return self._is_repeat(prefixes["start"], f"{prefixes['id']} {text}")
        if level:
            return level == "INFO" and (self._is_ready or _TABLES in prefixes["start"])
        return self._is_ready and (not text or (not text.startswith("{") and bool(_PROGRESS_BAR.search(text))))

    def _is_repeat(self, start: str, warning: str) -> bool:
        """Says whether the same warning was shown lately, as some models give one for each request."""
        now, before = time.monotonic(), self._warned_at.get(warning)
        if self._is_ready and before and now - before < REPEAT_SECONDS and start != self._last_start:
            return True
        if len(self._warned_at) >= _MOST_REMEMBERED:
            self._warned_at.clear()
        self._warned_at[warning], self._last_start = now, start
        return False
