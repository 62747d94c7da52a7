"""Tells a caller that their own `max_new_tokens` has cut the speech, which the engine's 200 does not."""

import re

from starlette.types import Message, Send

from omni_sm_serve.protocol import attributes
from omni_sm_serve.protocol.values import Fields

_TOKENS_HEADER = b"x-vllm-omni-output-tokens"
_LAST_EVENT = re.compile(rb'("type":"speech\.audio\.done")(.*?"output_tokens":(\d+))')


def limit_in(fields: Fields) -> int | None:
    limit = str(fields.get("max_new_tokens"))
    return int(limit) if re.fullmatch(r"[0-9]{1,9}", limit) else None


def marking(max_new_tokens: int, send: Send) -> Send:
    """Returns a `send` that adds `truncated=true` to the reply's attributes, or to its last event, if that is so."""

    def mark_event(found: re.Match[bytes]) -> bytes:
        return found.expand(rb'\1,"truncated":true\2') if int(found[3]) >= max_new_tokens else found[0]

    async def send_marked(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = dict(message["headers"])
            if int(headers.get(_TOKENS_HEADER, -1)) >= max_new_tokens:
                headers[attributes.HEADER] = b";".join(
                    filter(None, (headers.get(attributes.HEADER), b"truncated=true"))
                )
                message = {**message, "headers": list(headers.items())}
        elif b"speech.audio.done" in (body := message.get("body", b"")):
            message = {**message, "body": _LAST_EVENT.sub(mark_event, body)}
        await send(message)

    return send_marked
