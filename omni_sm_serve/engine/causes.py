"""Finds out from the engine's log why it failed, as it tells its callers only that a stage has died."""

import re
import time
from collections import deque

# As in "(StageEngineCoreProc_stage0_replica0 pid=14) ERROR 12-26 08:01:43 [core.py:193] ValueError: ...".
PREFIXES = re.compile(
    r"(?P<start>(?:\((?P<process>\w+) pid=\d+\)(?: |$))*(?:(?P<level>[A-Z]+) [\d-]+ [\d:]+ \[[^]]+\](?: |$))?)"
    r"(?:\[id=(?P<id>[\w-]+)\] )?"
)
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception)(?::.*)?)|[\w .-]{1,40}: (error: .*)")
_FATAL = re.compile(r"Stage\w+Proc (encountered a fatal error|failed to start)")
_DEAD = re.compile(r"Stage-(\d+) replica-\d+ is dead")
_STAGE_OF_PROCESS = re.compile(r"_stage(\d+)")
# An older exception belonged to some request, and did not cause the exit.
_RECENT_SECONDS = 60.0
_LONGEST = 600


class Causes:
    def __init__(self) -> None:
        self._stage: str | None = None
        self._dying_process: str | None = None
        self._of_stage: list[str] = []
        self._of_any: deque[tuple[float, str]] = deque(maxlen=20)

    def note(self, line: str) -> None:
        prefixes = PREFIXES.match(line)
        if prefixes is None or prefixes["level"] in ("DEBUG", "INFO", "WARNING"):
            return
        process, text = prefixes["process"] or "", line[prefixes.end() :]
        if self._dying_process is None and _FATAL.match(text):
            self._dying_process = process
            self._note_stage(_STAGE_OF_PROCESS.search(process))
        self._note_stage(_DEAD.search(text))
        if found := _EXCEPTION.fullmatch(text):
            exception = (found[1] or found[2])[:_LONGEST]
            self._of_any.append((time.monotonic(), exception))
            if process == self._dying_process:
                self._of_stage = [*self._of_stage[:1], exception]

    def _note_stage(self, found: re.Match[str] | None) -> None:
        if found and self._stage is None:  # the first stage to die takes the others with it
            self._stage = found[1]

    def of_stage(self) -> str | None:
        """Returns which stage died and why, or None if the log shows no such death."""
        stage = "A stage" if self._stage is None else f"Stage {self._stage}"
        if self._of_stage:
            return f"{stage} failed with {_chain(self._of_stage)}"
        if self._stage is None:
            return None
        # A stage inside the API's process leaves no line of its own. The engine's notice of a death is no cause.
        if recent := [exception for exception in self._recent() if not exception.startswith("EngineDeadError")]:
            return f"{stage} died. From the log: {_chain(recent)}"
        return f"{stage} ended without an exception, as it does when it is killed for lack of memory."

    def of_exit(self) -> str | None:
        """Returns the recent exceptions that may explain the engine's exit, if there are any."""
        recent = self._recent()
        return f"From its log: {_chain(recent)}" if recent else None

    def _recent(self) -> list[str]:
        since = time.monotonic() - _RECENT_SECONDS
        return [exception for when, exception in self._of_any.copy() if when > since]


def _chain(exceptions: list[str]) -> str:
    """Joins the first exception and the last, which are the cause and what it led to."""
    return " ... ".join(dict.fromkeys([exceptions[0], exceptions[-1]]))
