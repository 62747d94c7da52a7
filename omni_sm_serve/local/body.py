from starlette.requests import Request

from omni_sm_serve.local.faults import ValidationError


async def read_body(request: Request, limit: int) -> bytes:
    """Reads to the end even past the limit: a client that is cut off while it writes never sees the refusal."""
    body, size = bytearray(), 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= limit:
            body += chunk
    if size > limit:
        raise ValidationError(f"The request body has {size:,} bytes; the payload limit is {limit:,}.")
    return bytes(body)
