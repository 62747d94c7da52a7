"""Prints metrics in CloudWatch's embedded format, which autoscaling can follow and which takes no IAM right."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import msgspec

from omni_sm_serve import logs
from omni_sm_serve.gateway.metrics.open_work import OpenWork
from omni_sm_serve.protocol.cloudwatch import DIMENSION, ERRORS, LATENCY, NAMESPACE, OPEN_JOBS, OPEN_WORK

# This is under a minute, so that no minute in CloudWatch is left without a value.
PERIOD_SECONDS = 30.0
_MOST_VALUES = 100  # the format's limit for one metric in one line
_COUNTS = (OPEN_WORK, OPEN_JOBS, ERRORS)


class EmbeddedMetrics:
    """Collects the values of one period. Without an endpoint's name, it keeps none."""

    def __init__(self, endpoint_name: str | None, is_serving: Callable[[], bool]) -> None:
        self._endpoint_name = endpoint_name
        self._is_serving = is_serving
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self.open_work = OpenWork()
        # These count as open work too, and keep autoscaling from removing an instance.
        self.open_jobs = OpenWork()

    def add_time(self, name: str, seconds: float) -> None:
        if self._endpoint_name:
            self._values[name].append(round(seconds * 1000, 1))

    def add_ending(self, *, has_failed: bool) -> None:
        """Notes a 1 for a failure and a 0 otherwise, so that the metric's average is the share that has failed."""
        if self._endpoint_name:
            self._values[ERRORS].append(int(has_failed))

    def add_outcome(self, status: int, seconds: float) -> None:
        """Notes the end of a request or a job. Only a success has a latency, as refusals would flatter the rest."""
        self.add_ending(has_failed=status >= 500)
        if status < 400:
            self.add_time(LATENCY, seconds)

    async def run_upkeep(self) -> None:
        """Prints the metrics after each period, and a last time when it is cancelled."""
        while True:
            try:
                await asyncio.sleep(PERIOD_SECONDS)
            finally:
                self._print_period()

    def _print_period(self) -> None:
        counts: dict[str, float] = {ERRORS: 0}  # unless anything has ended
        work, jobs = self.open_work.take_mean(), self.open_jobs.take_mean()
        if self._is_serving():  # an instance that gets no calls would pull the endpoint's average down
            counts[OPEN_WORK] = round(work + jobs, 3)
        if jobs:
            counts[OPEN_JOBS] = round(jobs, 6)
        lists, self._values = self._values, defaultdict(list)
        for start in range(0, max([1, *map(len, lists.values())]), _MOST_VALUES):
            parts = {name: part for name, values in lists.items() if (part := values[start : start + _MOST_VALUES])}
            self._print(parts if start else counts | parts)

    def _print(self, values: Mapping[str, object]) -> None:
        """Writes the line past `logging`, whose level or format an application may have changed."""
        metrics = [{"Name": name, "Unit": "Count" if name in _COUNTS else "Milliseconds"} for name in values]
        directive = {"Namespace": NAMESPACE, "Dimensions": [[DIMENSION]], "Metrics": metrics}
        about = {"Timestamp": time.time_ns() // 10**6, "CloudWatchMetrics": [directive]}
        logs.output.write_line(msgspec.json.encode({"_aws": about, DIMENSION: self._endpoint_name, **values}))
