"""Lifts the limit on a form's text parts, as the gateway sends in them the media that it has fetched."""

import sys
from collections.abc import Callable
from typing import Any


def read_large_parts(get_form: Callable[..., Any], request: Any, **limits: Any) -> Any:
    return get_form(request, **limits | {"max_part_size": sys.maxsize})  # the gateway bounds the whole body
