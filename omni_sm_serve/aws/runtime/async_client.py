"""Defines the client for asyncio, which runs the calls of a Client in threads."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Self

from omni_sm_serve.aws import sdk
from omni_sm_serve.aws.runtime import threads
from omni_sm_serve.aws.runtime.bodies import Body, Messages
from omni_sm_serve.aws.runtime.client import Client
from omni_sm_serve.aws.runtime.reply_parser import OnText
from omni_sm_serve.aws.runtime.result import Result
from omni_sm_serve.aws.runtime.submissions import State, Submission
from omni_sm_serve.aws.runtime.transport import Reply, Request, Socket, Stream
from omni_sm_serve.progress import Progress


class AsyncStream:
    """Holds a successful reply that is still arriving. `async for` gives its chunks, split at any byte."""

    def __init__(self, stream: Stream, block: threads.Block) -> None:
        self.content_type = stream.content_type
        self.custom_attributes = stream.custom_attributes
        self._reader = threads.Reader(lambda: block.use(lambda: next(stream.chunks, None)))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if (chunk := await self._reader.read()) is None:
            raise StopAsyncIteration
        return chunk


class AsyncSocket:
    """Has the calls of Socket for asyncio. One task may send while another waits in `receive`."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._reader = threads.Reader(socket.receive)
        self._sending = asyncio.Lock()

    @property
    def close_reason(self) -> str:
        return self._socket.close_reason

    async def send(self, frame: str | bytes) -> None:
        """Sends one frame. Frames leave in the order of the calls, even if one of those is cancelled."""
        await asyncio.shield(self._send(frame))

    async def receive(self) -> str | bytes | None:
        """Returns the next frame, or None after a normal close. Cancelling this call alone loses no frame."""
        return await self._reader.read()

    async def close(self, code: int = 1000, reason: str = "") -> None:
        await threads.run(lambda: self._socket.close(code, reason))

    async def _send(self, frame: str | bytes) -> None:
        async with self._sending:
            await threads.run(lambda: self._socket.send(frame))


class AsyncSubmission:
    """Has the calls of Submission for asyncio. Cancelling `result` ends the wait, and not the request."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self.id = submission.id
        self.location = submission.location
        self.token = submission.token

    async def status(self) -> State:
        return await threads.run(self._submission.status)

    async def result(self, *, on_progress: Progress | None = None) -> Result:
        return await threads.run_reporting(lambda report: self._submission.result(on_progress=report), on_progress)


class AsyncClient:
    """Has the calls of Client for asyncio, with the same parameters. The tasks of one loop may share it.

    A cancelled call returns at once, and its stream or socket is closed. `on_text` and `on_progress` are plain
    functions, and are called on the loop.

    The first call raises what Client's constructor would, because setting up boto3 blocks.
    """

    def __init__(
        self,
        target: str,
        *,
        region: str | None = None,
        timeout: float = sdk.LONGEST_CALL_SECONDS,
        api_key: str | None = None,
        component: str | None = None,
        tenant: str | None = None,
    ) -> None:
        self._create = lambda: Client(
            target, region=region, timeout=timeout, api_key=api_key, component=component, tenant=tenant
        )
        self._first_call = asyncio.Lock()
        self._created: Client | None = None

    @classmethod
    def from_client(cls, client: Client) -> Self:
        """Returns an AsyncClient that makes its calls with `client`."""
        wrapper = cls("")
        wrapper._created = client
        return wrapper

    async def invoke(self, route: str | None, body: Body | None = None, *, attributes: str = "") -> Result:
        client = await self._client()
        return await threads.run(lambda: client.invoke(route, body, attributes=attributes))

    async def invoke_stream(
        self, route: str | None, body: Body | None = None, *, attributes: str = "", on_text: OnText | None = None
    ) -> Result:
        call = functools.partial((await self._client()).invoke_stream, route, body, attributes=attributes)
        return await threads.run_reporting(lambda report: call(on_text=report), on_text)

    async def invoke_async(
        self,
        route: str | None,
        body: Body | None = None,
        *,
        attributes: str = "",
        s3_input: str | None = None,
        on_progress: Progress | None = None,
    ) -> Result:
        call = functools.partial((await self._client()).invoke_async, route, body, attributes=attributes)
        return await threads.run_reporting(lambda report: call(s3_input=s3_input, on_progress=report), on_progress)

    async def submit(
        self, route: str | None, body: Body | None = None, *, attributes: str = "", s3_input: str | None = None
    ) -> AsyncSubmission:
        client = await self._client()
        submission = await threads.run(lambda: client.submit(route, body, attributes=attributes, s3_input=s3_input))
        return AsyncSubmission(submission)

    async def resume(self, token: str) -> AsyncSubmission:
        return AsyncSubmission((await self._client()).resume(token))

    async def converse(self, route: str, messages: Body | Messages, *, on_text: OnText | None = None) -> Result:
        client = await self._client()
        return await threads.run_reporting(lambda report: client.converse(route, messages, on_text=report), on_text)

    async def send(self, request: Request) -> Reply:
        client = await self._client()
        return await threads.run(lambda: client.send(request))

    @contextlib.asynccontextmanager
    async def open_stream(self, request: Request) -> AsyncIterator[AsyncStream]:
        client = await self._client()
        async with threads.block() as block:
            yield AsyncStream(await block.enter(lambda: client.open_stream(request)), block)

    async def send_async(
        self, request: Request, *, s3_input: str | None = None, on_progress: Progress | None = None
    ) -> Reply:
        call = functools.partial((await self._client()).send_async, request, s3_input=s3_input)
        return await threads.run_reporting(lambda report: call(on_progress=report), on_progress)

    @contextlib.asynccontextmanager
    async def connect(self, route: str, *, paced: bool = False) -> AsyncIterator[AsyncSocket]:
        client = await self._client()
        async with threads.block() as block:
            yield AsyncSocket(await block.enter(lambda: client.connect(route, paced=paced)))

    async def _client(self) -> Client:
        if self._created is None:
            async with self._first_call:
                self._created = self._created or await threads.run(self._create)
        return self._created
