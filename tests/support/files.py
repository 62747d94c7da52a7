"""A web server on loopback, for media by URL."""

import contextlib

from starlette.responses import RedirectResponse, Response

from tests.support.servers import run_app

# The setting with which a gateway fetches from `hosted`.
OWN_HOST = {"SM_VLLM_ALLOWED_MEDIA_DOMAINS": "127.0.0.1"}


@contextlib.contextmanager
def hosted(**files):
    """Yields the URL under which each name is served. A text is a redirect to it."""

    async def app(scope, receive, send):
        found = files.get(scope["path"][1:])
        reply = RedirectResponse(found) if isinstance(found, str) else Response(found, 404 if found is None else 200)
        await reply(scope, receive, send)

    with run_app(app, lifespan="off", loop="asyncio") as url:
        yield url


def chat_about(*urls, text="a red fox"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [{"type": "text", "text": text}, *parts]}]
