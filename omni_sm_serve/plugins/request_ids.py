"""Puts the gateway's id of a request into the engine's lines about it, so that one search finds them all."""

import contextvars
import logging
from collections.abc import Callable
from typing import Any

from omni_sm_serve.plugin_api import request_id


def tag_records() -> None:
    """Begins each message that is logged while the API handles a request with that request's id."""
    make_record = logging.getLogRecordFactory()

    def tagged(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if ours := request_id.get():
            record.msg = f"[id={ours}] {record.msg}"
        return record

    logging.setLogRecordFactory(tagged)


def extend_id(make_unique: Callable[[str], str], external_request_id: str) -> str:
    """Adds our id to the one that the stages get. Callers never see that one, and it still begins as theirs does."""
    ours = request_id.get()
    return make_unique(f"{external_request_id}-{ours}" if ours else external_request_id)


def start_without_id(start: Callable[[Any], None], client: Any) -> None:
    contextvars.Context().run(start, client)
