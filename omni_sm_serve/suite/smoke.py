"""Runs a smoke entry: one request, whose reply must meet the entry's rule and hold media that decodes."""

from typing import Any

from omni_sm_serve.errors import OmniError
from omni_sm_serve.progress import ProgressReporter
from omni_sm_serve.suite.calls import Caller
from omni_sm_serve.suite.entries import SmokeEntry
from omni_sm_serve.suite.payloads import to_request
from omni_sm_serve.suite.replies import verify_reply
from omni_sm_serve.suite.results import Check, Findings


def run_smoke(entry: SmokeEntry, fields: dict[str, Any], caller: Caller, report: ProgressReporter) -> Findings:
    report(f"Calling {entry.route}")
    streamed = fields.get("stream") in (True, "true") or "stream_format" in fields
    trip = caller.call(to_request(entry.route, fields, entry.content_type), streamed=streamed)
    rule = entry.rule.check(trip.reply.body)
    try:
        media = verify_reply(entry.route, trip.result).media
    except OmniError as error:
        return Findings([rule], [str(error)])
    return Findings([rule, *(Check(item.kind, item.description, "decodes", True) for item in media)])
