"""Reads an endpoint's log from CloudWatch."""

import heapq
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from omni_sm_serve.aws.control.account import AWS_ERRORS, Account, Description, as_deployment_error
from omni_sm_serve.aws.control.calls import log_group
from omni_sm_serve.errors import DeploymentError

FOLLOW_SECONDS = 2.0
_LAST_LINES = 20
# CloudWatch updates the time of a stream's last write late, usually within an hour.
_STALE_MS = 6 * 3600 * 1000
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_METRICS = re.compile(r'\{\s*"_aws"')


class _Stream:
    """Reads one instance's log. It keeps its place there, so no line is missed, however late it arrives."""

    def __init__(self, account: Account, endpoint: str, name: str, start: int) -> None:
        self._client = account.client("logs")
        self._instance = name.partition("/")[2]
        self._query = {"logGroupName": log_group(endpoint), "logStreamName": name, "startTime": start}
        self._place: dict[str, str] = {}

    def new_lines(self) -> Iterator[tuple[int, str]]:
        """Yields the lines that have come since the last call, each after its time."""
        for event in self._events(forwards=True):
            moment = datetime.fromtimestamp(event["timestamp"] / 1000, UTC)
            yield event["timestamp"], f"{moment:%FT%TZ} {self._instance} {_text(event)}"

    def last_lines(self) -> list[str]:
        found: list[str] = []
        for event in self._events(forwards=False):
            found.insert(0, _text(event))
            if len(found) == _LAST_LINES:
                break
        return found

    def _events(self, *, forwards: bool) -> Iterator[Description]:
        """Yields all events but those with metrics. A page may be empty: only a repeated token marks the end."""
        while True:
            page = self._client.get_log_events(**self._query, **self._place, startFromHead=forwards)
            events = page["events"] if forwards else reversed(page["events"])
            yield from (event for event in events if not _METRICS.match(event["message"]))
            if self._place == (place := {"nextToken": page["nextForwardToken" if forwards else "nextBackwardToken"]}):
                return
            self._place = place


def lines(account: Account, endpoint: str, since: float, *, follow: bool) -> Iterator[str]:
    """Yields the log lines of all the endpoint's instances, each with its time and instance id."""
    start = max(0, int(since * 1000))
    streams: dict[str, _Stream] = {}
    while True:
        with as_deployment_error(f"read {log_group(endpoint)}"):
            found = _streams(account, endpoint)
            if not found and not follow:
                raise DeploymentError(
                    f"{account.region} has no log for {endpoint}. It appears once a container has started, if the "
                    "execution role may write logs."
                )
            for stream in found:
                if stream.get("lastIngestionTime", start) > start - _STALE_MS:
                    streams.setdefault(name := stream["logStreamName"], _Stream(account, endpoint, name, start))
            for _, line in heapq.merge(*(stream.new_lines() for stream in streams.values()), key=lambda it: it[0]):
                yield line
        if not follow:
            return
        time.sleep(FOLLOW_SECONDS)


def log_tail(account: Account, endpoint: str, since: float) -> str | None:
    """Returns the last log lines of the newest instance that started after `since`, or None if none did."""
    start = int(since * 1000)
    try:
        new = [it for it in _streams(account, endpoint) if it["creationTime"] >= start]
        if not (own := [it for it in new if "data-log" not in it["logStreamName"]]):
            return None
        newest = max(own, key=lambda it: it["creationTime"])["logStreamName"]
        found = _Stream(account, endpoint, newest, 0).last_lines()
    except AWS_ERRORS as error:
        return f"The container's log, {log_group(endpoint)}, could not be read: {error}"
    more = f"For more, run: omni-sm-serve logs {endpoint} --region {account.region}"
    return "\n".join(["The container's last lines:", *(f"  {line}" for line in found), more])


def _streams(account: Account, endpoint: str) -> list[Description]:
    client = account.client("logs")
    try:
        return list(
            client.get_paginator("describe_log_streams").paginate(logGroupName=log_group(endpoint)).search("logStreams")
        )
    except client.exceptions.ResourceNotFoundException:
        return []


def _text(event: Description) -> str:
    """Returns the message with control characters replaced, as a line may quote a caller's terminal escapes."""
    return _CONTROLS.sub("\ufffd", event["message"].rstrip())
