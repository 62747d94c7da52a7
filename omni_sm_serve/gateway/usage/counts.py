"""Defines the counts of what one request, job or socket has used."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# OpenAI's routes have two names for each count of tokens.
_TOKENS = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}


@dataclass(slots=True)
class Usage:
    """Sums images, pixels, steps, frames, characters, audio_seconds, input_tokens and output_tokens, as they apply."""

    counts: dict[str, float] = field(default_factory=dict)
    # Its share of the time in which the engine was busy.
    engine_seconds: float = 0.0
    # Set for a part of some work. That work gets the part's time, and counts the rest by itself.
    _whole: "Usage | None" = None

    def for_time_alone(self) -> "Usage":
        return Usage(_whole=self)

    @property
    def is_for_time_alone(self) -> bool:
        return self._whole is not None

    def add_time(self, seconds: float) -> None:
        (self._whole or self).engine_seconds += seconds

    def add(self, counts: Mapping[str, float]) -> None:
        for name, count in counts.items():
            if count:
                self.counts[name] = self.counts.get(name, 0) + count

    @property
    def rounded(self) -> dict[str, float]:
        return {name: round(count, 3) for name, count in sorted(self.counts.items())}

    @property
    def attribute(self) -> str:
        """Returns the counts as the value of a reply's custom attribute."""
        return "+".join(f"{name}:{count}" for name, count in self.rounded.items())

    @property
    def log_fields(self) -> dict[str, Any]:
        return {"usage": self.rounded, "engine_share_ms": round(self.engine_seconds * 1000)}


def tokens_in(usage: Any) -> dict[str, int]:
    """Returns the counts of tokens in one of the engine's `usage` objects."""
    if not isinstance(usage, dict):
        return {}
    found = {name: usage.get(name) or usage.get(other) for name, other in _TOKENS.items()}
    return {name: count for name, count in found.items() if isinstance(count, int)}
