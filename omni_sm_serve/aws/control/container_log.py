"""Reads an endpoint's log from CloudWatch."""

import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from omni_sm_serve.aws.control.account import AWS_ERRORS, Account, as_deployment_error
from omni_sm_serve.errors import DeploymentError

FOLLOW_SECONDS = 2.0
_LAST_LINES = 20
# One instance's lines may arrive this much later than another's.
_LATE_MS = 60_000
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def log_group(endpoint: str) -> str:
    return f"/aws/sagemaker/Endpoints/{endpoint}"


def lines(account: Account, endpoint: str, since: float, *, follow: bool) -> Iterator[str]:
    """Yields the log lines of all the endpoint's instances, each with its time and instance id."""
    start = max(0, int(since * 1000))
    seen: dict[str, int] = {}
    while True:
        with as_deployment_error(f"read {log_group(endpoint)}"):
            for event in _events(account, endpoint, start, may_be_missing=follow):
                if event["eventId"] not in seen:
                    seen[event["eventId"]] = event["timestamp"]
                    moment = datetime.fromtimestamp(event["timestamp"] / 1000, UTC)
                    yield f"{moment:%FT%TZ} {event['logStreamName'].partition('/')[2]} {_text(event)}"
        if not follow:
            return
        start = max([start, *(stamp - _LATE_MS for stamp in seen.values())])
        seen = {event: stamp for event, stamp in seen.items() if stamp >= start}
        time.sleep(FOLLOW_SECONDS)


def log_tail(account: Account, endpoint: str, since: float) -> str:
    """Returns the last log lines of the newest instance that started after `since`, to explain a failed start."""
    client, group = account.client("logs"), log_group(endpoint)
    try:
        found = client.describe_log_streams(logGroupName=group, orderBy="LastEventTime", descending=True)["logStreams"]
        new = [it for it in found if it["creationTime"] >= int(since * 1000) and "data-log" not in it["logStreamName"]]
        if not new:
            return f"No container has written to {group}."
        stream = max(new, key=lambda it: it["creationTime"])["logStreamName"]
        events = client.get_log_events(logGroupName=group, logStreamName=stream, limit=_LAST_LINES)["events"]
    except AWS_ERRORS as error:
        return f"The container's log, {group}, could not be read: {error}"
    more = f"For more, run: omni-sm-serve logs {endpoint} --region {account.region}"
    return "\n".join(["The container's last lines:", *(f"  {_text(event)}" for event in events), more])


def _events(account: Account, endpoint: str, start: int, *, may_be_missing: bool) -> Iterator[dict[str, Any]]:
    client = account.client("logs")
    try:
        for page in client.get_paginator("filter_log_events").paginate(
            logGroupName=log_group(endpoint), startTime=start
        ):
            yield from page["events"]
    except client.exceptions.ResourceNotFoundException:
        if not may_be_missing:
            raise DeploymentError(
                f"{account.region} has no log for {endpoint}. It appears once a container has started, if the "
                "execution role may write logs."
            ) from None


def _text(event: dict[str, Any]) -> str:
    """Returns the message with control characters replaced, as a line may quote a caller's terminal escapes."""
    return _CONTROLS.sub("\ufffd", event["message"].rstrip())
