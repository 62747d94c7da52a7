"""What became of an entry."""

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
    """`required` and `passed` are None for a figure that the entry sets no threshold on."""

    name: str
    measured: float | str | None
    required: str | None = None
    passed: bool | None = None


@dataclass(frozen=True)
class Findings:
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
    """A skip is not 0, or CI would count it as a pass. 2 is taken: it means a wrong command line."""
    statuses = {result.status for result in results}
    if Status.FAILED in statuses:
        return 1
    if Status.SKIPPED in statuses:
        return 3
    return 0
