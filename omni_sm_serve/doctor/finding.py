from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """`fail` means that `serve` would not work as configured; `warn`, that something may not."""

    level: Literal["ok", "warn", "fail"]
    subject: str
    text: str
