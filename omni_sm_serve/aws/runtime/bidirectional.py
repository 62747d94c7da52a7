"""Opens a bidirectional stream to an endpoint. boto3 lacks the operation, so this uses AWS's asyncio client."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import urlsplit

from anyio.from_thread import BlockingPortal, start_blocking_portal
from aws_sdk_sagemaker_runtime_http2 import models  # type: ignore[import-untyped]
from aws_sdk_sagemaker_runtime_http2.client import AsyncSageMakerRuntimeHTTP2Client  # type: ignore[import-untyped]
from aws_sdk_sagemaker_runtime_http2.config import AsyncSageMakerRuntimeHTTP2Config  # type: ignore[import-untyped]
from awscrt.exceptions import AwsCrtError  # type: ignore[import-untyped]
from botocore.client import ClientMeta
from botocore.credentials import ReadOnlyCredentials
from smithy_aws_core.identity import StaticCredentialsResolver
from smithy_core.aio.eventstream import DuplexEventStream
from smithy_core.exceptions import SmithyError
from smithy_http.aio.crt import AWSCRTHTTPClient

from omni_sm_serve.aws.runtime import transport
from omni_sm_serve.aws.runtime.cancellation import on_cancel
from omni_sm_serve.aws.runtime.transport import Socket
from omni_sm_serve.errors import InvocationError
from omni_sm_serve.logs import log

_Duplex = DuplexEventStream[Any, Any, Any]
_BROKEN = (SmithyError, AwsCrtError, OSError)
_CLOSE_SECONDS = 2.0
_PORT = 8443


@contextlib.contextmanager
def open_socket(
    name: str, route: str, runtime: ClientMeta, keys: ReadOnlyCredentials, timeout: float
) -> Iterator[Socket]:
    """Yields an open stream, in the region and on the host of boto3's `runtime` client.

    Its event loop runs in its own thread, so this also works where a loop is already running, as in a notebook.
    """
    path, _, query = route.partition("?")
    call = models.InvokeEndpointWithBidirectionalStreamInput(
        endpoint_name=name,
        model_invocation_path=path.strip("/") or None,  # SageMaker refuses a leading slash
        model_query_string=query or None,
    )
    opening = _open(call, runtime, keys, min(timeout, transport.CONNECT_SECONDS))
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(opening) as stream,
        contextlib.closing(_EventSocket(portal, stream, timeout)) as socket,
        on_cancel(socket.close),
    ):
        yield socket


@contextlib.asynccontextmanager
async def _open(
    call: models.InvokeEndpointWithBidirectionalStreamInput,
    runtime: ClientMeta,
    keys: ReadOnlyCredentials,
    seconds: float,
) -> AsyncIterator[_Duplex]:
    # When a stream ends before its input does, a task of awscrt's fails, and nothing can await it. The loop is ours.
    asyncio.get_running_loop().set_exception_handler(lambda _, context: log.debug("%s", context))
    config = await AsyncSageMakerRuntimeHTTP2Config.resolve(
        region=runtime.region_name,
        transport=AWSCRTHTTPClient(),
        max_attempts=1,
        # Use boto3's credentials, so that every mode has the same identity.
        aws_credentials_identity_resolver=StaticCredentialsResolver(),
        aws_access_key_id=keys.access_key,
        aws_secret_access_key=keys.secret_key,
        aws_session_token=keys.token,
    )
    config.endpoint_uri = _address(config.endpoint_uri, runtime.endpoint_url)
    async with AsyncSageMakerRuntimeHTTP2Client(config) as client:
        try:
            async with asyncio.timeout(seconds):
                stream = await client.invoke_endpoint_with_bidirectional_stream(call)
                await stream.await_output()
        except TimeoutError:
            raise InvocationError(
                f"The stream to {config.endpoint_uri} did not open within {seconds:g} s. AWS's client hangs when the "
                "address is unreachable, when its certificate is not trusted (SSL_CERT_FILE), and when the endpoint "
                "has no recent InferenceAmiVersion."
            ) from None
        except _BROKEN as error:
            raise InvocationError(f"The stream was refused: {_describe(error)}") from error
        try:
            yield stream
        finally:
            with contextlib.suppress(*_BROKEN):
                await asyncio.wait_for(stream.close(), _CLOSE_SECONDS)


def _address(configured: str | None, botocores: str) -> str:
    """Returns botocore's address with the port for these streams, unless one is configured for this client alone.

    The client's own default lacks the port, and knows neither partitions nor FIPS.
    """
    if configured and configured not in (botocores, os.environ.get("AWS_ENDPOINT_URL")):
        return configured
    url = urlsplit(botocores)
    if url.scheme != "https":
        raise InvocationError(
            f"A bidirectional stream needs TLS, which {botocores} lacks. "
            "Set AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME_HTTP2 to an https address."
        )
    return botocores if url.port else url._replace(netloc=f"{url.netloc}:{_PORT}").geturl()


class _EventSocket:
    close_reason = ""

    def __init__(self, portal: BlockingPortal, stream: _Duplex, timeout: float) -> None:
        self._portal = portal
        self._stream = stream
        self._timeout = timeout
        self._reading: asyncio.Future[Any] | None = None
        self._closed: asyncio.Future[None] = portal.call(asyncio.get_running_loop).create_future()

    def send(self, frame: str | bytes) -> None:
        if not self._closed.done():
            self._portal.call(self._send, frame)

    def receive(self) -> str | bytes | None:
        return None if self._closed.done() else self._portal.call(self._receive)

    def close(self, code: int = 1000, reason: str = "") -> None:
        if not self._closed.done():
            self._portal.call(self._close)

    async def _close(self) -> None:
        if not self._closed.done():
            self._closed.set_result(None)
        with contextlib.suppress(*_BROKEN):
            await asyncio.wait_for(self._stream.input_stream.close(), _CLOSE_SECONDS)

    async def _send(self, frame: str | bytes) -> None:
        data, kind = (frame.encode(), "UTF8") if isinstance(frame, str) else (frame, "BINARY")
        part = models.RequestPayloadPart(bytes_=data, data_type=kind, completion_state="COMPLETE")
        with contextlib.suppress(*_BROKEN):
            await asyncio.wait_for(
                self._stream.input_stream.send(models.RequestStreamEventPayloadPart(part)), self._timeout
            )

    async def _receive(self) -> str | bytes | None:
        parts: list[models.ResponsePayloadPart] = []
        while not parts or parts[-1].completion_state == "PARTIAL":
            if (event := await self._next_event()) is None:
                if parts:
                    raise transport.closed_error(None, "it ended in the middle of a message.")
                return None
            if isinstance(event, models.ResponseStreamEventPayloadPart):
                parts.append(event.value)
        data = b"".join(part.bytes_ or b"" for part in parts)
        return data.decode(errors="replace") if parts[0].data_type == "UTF8" else data

    async def _next_event(self) -> Any:
        assert self._stream.output_stream
        # A read outlives a time-out, as awscrt cannot cancel one cleanly.
        reading = self._reading = self._reading or asyncio.ensure_future(self._stream.output_stream.receive())
        await asyncio.wait([reading, self._closed], timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
        if self._closed.done():
            return None
        if not reading.done():
            raise transport.timeout_error(self._timeout)
        self._reading = None
        try:
            return reading.result()
        except models.ModelStreamError as error:
            code = int(error.error_code) if error.error_code and error.error_code.isdecimal() else None
            self.close_reason = error.message or ""
            if code == 1000:  # AWS does not say whether a normal close is reported
                return None
            raise transport.closed_error(code, error.message) from error
        except _BROKEN as error:
            raise transport.closed_error(None, _describe(error)) from error


def _describe(error: Exception) -> str:
    return f"{getattr(error, 'message', None) or error} ({type(error).__name__})"
