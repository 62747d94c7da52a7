"""Runs a benchmark entry: each of a fixed number of callers sends its next request when its last is answered."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

from omni_sm_serve.errors import OmniError
from omni_sm_serve.progress import ProgressReporter
from omni_sm_serve.protocol.routes import FORM_DATA_ROUTES
from omni_sm_serve.suite.calls import Caller, RoundTrip
from omni_sm_serve.suite.entries import JSON, MULTIPART, BenchConfig, BenchEntry
from omni_sm_serve.suite.metrics import Timing
from omni_sm_serve.suite.payloads import to_request
from omni_sm_serve.suite.replies import verify_reply
from omni_sm_serve.suite.results import Check, Findings
from omni_sm_serve.suite.workloads import scene

_CAUSES_SHOWN = 3


def run_bench(entry: BenchEntry, fields: dict[str, Any], caller: Caller, report: ProgressReporter) -> Findings:
    config, workload = entry.benchmark_config, entry.workload
    content_type = MULTIPART if entry.route in FORM_DATA_ROUTES else JSON

    def call(index: int) -> RoundTrip:
        request = to_request(entry.route, workload.prompt(scene(index)) | fields, content_type)
        return caller.call(request, streamed=workload.streams)

    # The engine compiles for each new shape of request. If this one fails, so would the others.
    report("Warming up")
    verify_reply(entry.route, call(-1).result)

    timings: list[Timing] = []
    failures: Counter[str] = Counter()
    for outcome in _load(call, config, report):
        try:
            if isinstance(outcome, str):
                raise OmniError(outcome)
            timings.append(_timing(entry.route, outcome))
        except OmniError as error:
            failures[str(error)] += 1
    checks = [Check("failed_requests", failures.total(), f"0 of {config.num_prompts}", not failures)]
    checks += [metric.check(metric.measure(timings), config.thresholds) for metric in workload.metrics]
    return Findings(checks, [f"{count} failed: {cause}" for cause, count in failures.most_common(_CAUSES_SHOWN)])


def _load(call: Callable[[int], RoundTrip], config: BenchConfig, report: ProgressReporter) -> Iterator[RoundTrip | str]:
    """Sends all requests, and then yields each one's round trip, or why it failed.

    Nothing is yielded until the last request has ended, so that decoding takes no CPU time from the requests. The
    replies wait in a file, as they may not fit in memory.
    """

    def attempt(index: int) -> RoundTrip | str:
        try:
            return call(index)
        except OmniError as error:
            return str(error)

    with tempfile.TemporaryFile() as spool:
        # Unlike an executor's threads, these do not hold up the exit after Ctrl-C.
        with ThreadPool(min(config.concurrency, config.num_prompts)) as pool:
            for done, outcome in enumerate(pool.imap_unordered(attempt, range(config.num_prompts)), 1):
                pickle.dump(outcome, spool)
                report("Requests", f"{done} of {config.num_prompts}")
        report("Decoding the replies")
        spool.seek(0)
        for _ in range(config.num_prompts):
            yield pickle.load(spool)


def _timing(route: str, trip: RoundTrip) -> Timing:
    contents = verify_reply(route, trip.result)
    kinds = Counter(item.kind for item in contents.media)
    return Timing(
        started=trip.started,
        ended=trip.ended,
        first_token=trip.first_token,
        tokens=contents.tokens,
        images=kinds["image"],
        videos=kinds["video"],
        audio_seconds=sum(item.seconds for item in contents.media),
    )
