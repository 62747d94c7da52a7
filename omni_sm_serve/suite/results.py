"""Defines the outcome of an entry, and the exit status of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from omni_sm_serve.errors import OmniError


class SkipError(OmniError):
    """The entry needs a model or a file that is not on this machine."""


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Check:
    """Holds one measured value. `required` and `passed` are None if the entry sets no threshold on it."""

    name: str
    measured: float | str | None
    required: str | None = None
    passed: bool | None = None


@dataclass(frozen=True)
class Findings:
    """Holds the checks and the problems that running one entry produced."""

    checks: Sequence[Check] = ()
    problems: Sequence[str] = ()

    @property
    def status(self) -> Status:
        missed = any(check.passed is False for check in self.checks)
        return Status.FAILED if missed or self.problems else Status.PASSED


@dataclass(frozen=True)
class EntryResult:
    name: str
    group: str
    status: Status
    checks: Sequence[Check] = ()
    messages: Sequence[str] = ()


def exit_status(results: Sequence[EntryResult]) -> int:
    """Returns 1 if any entry failed, else 3 if any was skipped, else 0.

    A skip is not 0, or CI would count it as a pass, and 2 means a wrong command line.
    """
    statuses = {result.status for result in results}
    if Status.FAILED in statuses:
        return 1
    if Status.SKIPPED in statuses:
        return 3
    return 0
