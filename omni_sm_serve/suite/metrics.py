"""Computes a benchmark's metrics, and checks them against its thresholds."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from omni_sm_serve.suite.results import Check


@dataclass(frozen=True)
class Timing:
    """Holds the measurements of one successful request, in seconds. None means that the reply did not report it."""

    started: float
    ended: float
    first_token: float | None = None
    tokens: int | None = None
    images: int = 0
    videos: int = 0
    audio_seconds: float = 0


@dataclass(frozen=True)
class Metric:
    """Defines a throughput or a latency.

    With `is_floor`, it is a sum per second of the whole run, and its threshold is a minimum. Otherwise it is the 95th
    percentile in milliseconds, and its threshold is a maximum.
    """

    name: str
    value_of: Callable[[Timing], float | None]
    is_floor: bool = True

    @property
    def threshold_key(self) -> str:
        return f"{'min' if self.is_floor else 'max'}_{self.name}"

    def measure(self, timings: Sequence[Timing]) -> float | None:
        values = [value for timing in timings if (value := self.value_of(timing)) is not None]
        if not values or len(values) < len(timings):
            return None
        if self.is_floor:
            return sum(values) / (max(timing.ended for timing in timings) - min(timing.started for timing in timings))
        return 1000 * _p95(values)

    def check(self, measured: float | None, thresholds: Mapping[str, float]) -> Check:
        """Compares a value with its threshold, if it has one.

        A value that could not be measured fails the threshold.
        """
        if (limit := thresholds.get(self.threshold_key)) is None:
            return Check(self.name, measured)
        passed = measured is not None and (measured >= limit if self.is_floor else measured <= limit)
        return Check(self.name, measured, f"{'>=' if self.is_floor else '<='} {limit:.12g}", passed)


def _p95(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1] if len(values) > 1 else values[0]


def _time_to_first_token(timing: Timing) -> float | None:
    return None if timing.first_token is None else timing.first_token - timing.started


REQUESTS = Metric("rps", lambda _: 1)
IMAGES = Metric("images_per_s", lambda timing: timing.images)
VIDEOS = Metric("videos_per_s", lambda timing: timing.videos)
AUDIO = Metric("audio_rtf_mult", lambda timing: timing.audio_seconds)
TOKENS = Metric("output_tps", lambda timing: timing.tokens)
LATENCY = Metric("p95_e2e_ms", lambda timing: timing.ended - timing.started, is_floor=False)
FIRST_TOKEN = Metric("p95_ttft_ms", _time_to_first_token, is_floor=False)
