"""Calls a SageMaker endpoint through boto3."""

import contextlib
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from boto3.session import Session
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError, ReadTimeoutError
from urllib3 import BaseHTTPResponse
from urllib3 import exceptions as urllib3_errors

from omni_sm_serve.aws import features, sdk
from omni_sm_serve.aws.runtime import transport
from omni_sm_serve.aws.runtime.async_inference import AsyncInference
from omni_sm_serve.aws.runtime.cancellation import on_cancel
from omni_sm_serve.aws.runtime.receipts import Receipt
from omni_sm_serve.aws.runtime.transport import Reply, Request, Socket, Stream
from omni_sm_serve.errors import InvocationError, InvocationTimeoutError, OmniError, UndeliveredError, install_hint

if TYPE_CHECKING:
    from botocore.eventstream import EventStream

_POOL_SIZE = 1024  # connections are opened on demand, so this only lets many threads keep theirs
_TOO_SLOW = re.compile(r"timed out|ModelInvocationTimeExceeded", re.IGNORECASE)
_RETRYABLE_CODES = ("ThrottlingException", "ModelNotReadyException", "ServiceUnavailable")
_BROKEN_OFF = (HTTPClientError, IncompleteReadError, urllib3_errors.HTTPError)


class Endpoint:
    """Sends requests to a SageMaker endpoint. It never retries, as a retry would generate a second time."""

    def __init__(self, name: str, session: Session, timeout: float, component: str | None) -> None:
        self._name = name
        self._component = component
        self._session = session
        self._timeout = timeout
        # botocore's default is to send again after a time-out, which would start the generation a second time.
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=transport.CONNECT_SECONDS,
            read_timeout=timeout,
            max_pool_connections=_POOL_SIZE,
            tcp_keepalive=True,
        )
        with sdk.configuring():
            self._runtime = session.client("sagemaker-runtime", config=config)
        self._runtime.meta.events.register("after-call.*.InvokeEndpointWithResponseStream", _keep_raw_response)
        self._async = AsyncInference(session, self._runtime)

    def send(self, request: Request) -> Reply:
        with self._errors():
            response = self._runtime.invoke_endpoint(**self._parameters(request), Body=request.body)
            return Reply(response.get("ContentType", ""), response["Body"].read(), response.get("CustomAttributes", ""))

    def enqueue(self, request: Request, s3_input: str | None) -> Receipt:
        self._refuse_component("An asynchronous call")
        with self._errors():
            return self._async.enqueue(self._parameters(request), request.body, s3_input)

    def outcome(self, receipt: Receipt) -> Reply | InvocationError | None:
        return self._async.outcome(receipt)

    @contextlib.contextmanager
    def open_stream(self, request: Request) -> Iterator[Stream]:
        request = request.with_attributes("stream=true")
        with self._errors():
            response: Any = self._runtime.invoke_endpoint_with_response_stream(
                **self._parameters(request), Body=request.body
            )
        with contextlib.closing(response["Body"]) as events, on_cancel(lambda: _shut_down(response["Raw"])):
            yield Stream(response.get("ContentType", ""), self._chunks(events), response.get("CustomAttributes", ""))

    def connect(self, route: str) -> contextlib.AbstractContextManager[Socket]:
        self._refuse_component("A bidirectional stream")
        if sys.version_info < (3, 12):
            raise OmniError("AWS's client for bidirectional streams needs Python 3.12 or newer.")
        features.BIDIRECTIONAL.require()
        if not find_spec("awscrt"):
            raise OmniError(f"A bidirectional stream needs awscrt. {install_hint('aws')}")
        from omni_sm_serve.aws.runtime.bidirectional import open_socket

        with self._errors():
            if (credentials := self._session.get_credentials()) is None:
                raise InvocationError("Unable to locate AWS credentials.")
            keys = credentials.get_frozen_credentials()
        return open_socket(self._name, route, self._runtime.meta, keys, self._timeout)

    def _refuse_component(self, call: str) -> None:
        if self._component:
            raise InvocationError(f"{call} cannot name a component: SageMaker's API has no such parameter.")

    def _parameters(self, request: Request) -> dict[str, Any]:
        optional = {"CustomAttributes": request.custom_attributes, "InferenceComponentName": self._component}
        given = {name: value for name, value in optional.items() if value}
        return {"EndpointName": self._name, "ContentType": request.content_type, **given}

    def _chunks(self, events: "EventStream[Any]") -> Iterator[bytes]:
        with self._errors():
            for event in events:
                if chunk := event.get("PayloadPart", {}).get("Bytes"):
                    yield chunk

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            raise _explain(error) from error
        # An event stream reads from urllib3 directly, so botocore does not translate its errors.
        except (ReadTimeoutError, urllib3_errors.ReadTimeoutError) as error:
            raise transport.timeout_error(self._timeout) from error
        except (BotoCoreError, urllib3_errors.HTTPError) as error:
            kind = InvocationError if isinstance(error, _BROKEN_OFF) else UndeliveredError
            raise kind(f"The call to {self._name} failed: {error}") from error


def _keep_raw_response(http_response: AWSResponse, parsed: dict[str, Any], **_: object) -> None:
    parsed["Raw"] = http_response.raw


def _shut_down(response: BaseHTTPResponse) -> None:
    """Wakes the thread that reads the response. Closing it would wait for that read."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # it has been read to its end
        response.shutdown()


def _explain(error: ClientError) -> InvocationError:
    response: Any = error.response
    code, message = response["Error"].get("Code", ""), response["Error"].get("Message") or "No reason was given."
    if status := response.get("OriginalStatusCode"):
        return transport.status_error(status, (response.get("OriginalMessage") or message).encode())
    if code in ("ModelError", "ModelStreamError") and _TOO_SLOW.search(message):
        return InvocationTimeoutError(
            f"SageMaker stopped waiting: {message} The request was not sent again. "
            "An asynchronous endpoint allows up to an hour."
        )
    text = f"{error.operation_name} failed ({code}): {message}"
    status = 429 if code in _RETRYABLE_CODES else response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    if 400 <= status < 500 and code not in ("ModelError", "ModelStreamError"):
        return UndeliveredError(text, aws_status=status)
    return InvocationError(text)
