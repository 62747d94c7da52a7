"""Checks SM_VLLM_API_KEY.

The engine's own check leaves /invocations open, and reads only one key from the environment.
"""

import hmac
from collections.abc import Iterable

from omni_sm_serve.errors import UnauthorizedError
from omni_sm_serve.logs import log


class ApiKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = [key.encode() for key in keys]
        self.engine_headers = {b"authorization": b"Bearer " + self._keys[0]} if self._keys else {}
        if self._keys:
            log.warning(
                "An API key is set, but SageMaker strips the Authorization header: every call through a SageMaker "
                "endpoint will get a 401. Unset SM_VLLM_API_KEY there, and control access with IAM."
            )

    def check(self, headers: dict[bytes, bytes]) -> None:
        if not self._keys:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not any(hmac.compare_digest(token.strip(), key) for key in self._keys):
            raise UnauthorizedError("Send the API key as 'Authorization: Bearer KEY'. SageMaker strips that header.")
