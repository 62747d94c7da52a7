"""Defines the record needed to collect a request's result later. Users keep it as a token, so it is a stored format."""

import time
from typing import Literal, Self

import msgspec

from omni_sm_serve.errors import InvocationError


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies a submitted request, and says where its result will be."""

    format: Literal[1] = 1
    kind: Literal["async", "job"]
    id: str
    # This is an S3 object, or the route of a job's video.
    location: str
    submitted_at: float = msgspec.field(default_factory=time.time)
    # These S3 objects are where an error would appear, and where the request was uploaded.
    failure: str | None = None
    staged: str | None = None
    # The request asked for raw PCM. S3 may lose the content type that would show it.
    is_pcm: bool = False
    ignored: tuple[str, ...] = ()

    @classmethod
    def from_token(cls, token: str) -> Self:
        try:
            return msgspec.json.decode(token, type=cls)
        except msgspec.DecodeError as error:
            raise InvocationError(
                f"This is not the token of a submission, or a later release made it: {error}"
            ) from None

    @property
    def token(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def location_hint(self) -> str:
        return f"The request was not sent again. Its result will be at {self.location}"
