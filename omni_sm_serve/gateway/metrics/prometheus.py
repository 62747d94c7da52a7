"""Defines the gateway's Prometheus series. Every label is a known route or a status, so their number is bounded."""

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 900.0)
_GAUGES = {
    "ready": "1 while /ping answers 200.",
    "queue_depth": "Requests waiting in the gateway.",
    "queue_bytes": "Size of the bodies in the gateway, arriving or waiting.",
    "admitted_requests": "Diffusion requests inside the engine.",
}
_COUNTERS = {
    "engine_restarts": "Times a lost engine came back.",
    "log_lines_dropped": "Lines of the log that standard output did not take.",
}


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, _BOUNDS), "+Inf"], itertools.accumulate(self.counts), strict=True))


class Metrics(Collector):
    """Keeps plain counters, as in the engine's process the library's own would also land in its multiprocess files."""

    def __init__(self) -> None:
        self.requests: defaultdict[tuple[str, int], _Histogram] = defaultdict(_Histogram)
        self.queue_wait = _Histogram()
        self.open_sockets = 0
        self.socket_closes: Counter[tuple[str, str]] = Counter()
        self._adapter_switches = 0
        self._last_adapter: int | None = None
        self._readings: Mapping[str, float] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def use_adapter(self, adapter_id: int | None) -> None:
        if adapter_id != self._last_adapter:
            self._adapter_switches += 1
        self._last_adapter = adapter_id

    def render(self, readings: Mapping[str, float]) -> bytes:
        """Returns all series in Prometheus's text format. `readings` are the values that other components keep."""
        self._readings = readings
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        labels = ["route", "status"]
        requests = CounterMetricFamily("omni_sm_requests", "HTTP requests answered.", labels=labels)
        latency = HistogramMetricFamily("omni_sm_request_duration_seconds", "Arrival to last byte.", labels=labels)
        for (route, status), seen in self.requests.items():
            requests.add_metric([route, str(status)], sum(seen.counts))
            latency.add_metric([route, str(status)], seen.buckets(), seen.total)
        closes = CounterMetricFamily("omni_sm_sockets_closed", "WebSockets closed.", labels=["route", "code"])
        for close, count in self.socket_closes.items():
            closes.add_metric(close, count)
        yield from (requests, latency, closes)
        wait = self.queue_wait
        yield HistogramMetricFamily("omni_sm_queue_wait_seconds", "Time in the queue.", wait.buckets(), wait.total)
        yield CounterMetricFamily("omni_sm_adapter_switches", "Changes of adapter.", self._adapter_switches)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"omni_sm_{name}", meaning, self._readings.get(name, 0))
        yield GaugeMetricFamily("omni_sm_open_sockets", "WebSockets open.", self.open_sockets)
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"omni_sm_{name}", meaning, self._readings.get(name, 0))
