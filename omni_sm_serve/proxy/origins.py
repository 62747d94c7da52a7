"""The proxy spends the user's credentials, so no web page but its own may reach it."""

import re

from starlette.datastructures import Headers

from omni_sm_serve.errors import ForbiddenError, quoted

# Any port, as ssh may forward another. A name that an attacker's DNS points here is not among these.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


def check_caller(headers: Headers, *, is_page: bool) -> None:
    host = headers.get("host", "")
    if not _OWN_HOST.fullmatch(host):
        raise ForbiddenError(f"The proxy answers only as 127.0.0.1 or localhost, and not as {quoted(host)}.")
    # A browser sends no Origin for an image or a link. A link to the page calls nothing that generates.
    is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_page
    if is_foreign or any(origin != f"http://{host}" for origin in headers.getlist("origin")):
        raise ForbiddenError("The proxy takes no request from another web page, as it spends your AWS credentials.")
