"""Defines the result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """Holds one line of the report.

    `fail` means that `serve` would not work as configured, and `warn` that something may not work.
    """

    level: Literal["ok", "warn", "fail"]
    subject: str
    text: str
