"""Refuses a request that has a listed word in any of its texts. Use it as OMNI_SM_HOOKS."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from omni_sm_serve.hooks import Refusal, Request

BANNED = re.compile(r"\b(gore|beheading)\b")


def before(request: Request) -> None:
    for text in texts_in(request.fields):
        if BANNED.search(unicodedata.normalize("NFKC", text).casefold()):
            raise Refusal("The request is against this service's content policy.")


def texts_in(value: Any) -> Iterator[str]:
    """Yields the texts at any depth, as in a chat's messages or a batch's items, but for media and what to avoid."""
    if isinstance(value, dict):
        value = [inner for name, inner in value.items() if name != "negative_prompt"]
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, str) and not re.fullmatch(r"(data:[\w/.+-]+;base64,)?[A-Za-z0-9+/=]{200,}", value):
        yield value
