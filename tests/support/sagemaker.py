"""A local SageMaker and a local S3, for tests that use AWS's own clients.

    with local_s3() as s3, local_sagemaker(container_url):
        boto3.client("sagemaker-runtime").invoke_endpoint(EndpointName="any", Body=b"{}")
        s3.put_object(Bucket=BUCKET, Key="in.json", Body=b"{}")

While a block is open, the standard variables are set in os.environ, so clients and child processes made inside it
need no endpoint argument: AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME, and for the bidirectional client
AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME_HTTP2 and SSL_CERT_FILE. Only async invocations need `local_s3`. It takes a second
or two to import moto, so keep that one in a module's fixture; `local_sagemaker` is cheap.
"""

import asyncio
import contextlib
import io
import os
import threading
import time
from unittest import mock

import boto3
import pytest
import uvloop
from botocore.config import Config

from omni_sm_serve.local.app import create_app
from omni_sm_serve.local.limits import Limits
from omni_sm_serve.local.server import listening
from tests.support.servers import wait_until

BUCKET = "media"


def skip_without(feature):
    """Skips the rest of the test, or of the module, if the installed SDK lacks this one of `aws.features`."""
    if not feature.is_available:
        pytest.skip(f"it needs {feature.package} {feature.version}", allow_module_level=True)


def runtime_client():
    """boto3's runtime client, without its retries, and with a socket time-out beyond SageMaker's 60 s."""
    return boto3.client("sagemaker-runtime", config=Config(read_timeout=70, retries={"total_max_attempts": 1}))


def outcome(s3, accepted, seconds=10):
    """Waits for an async invocation. Returns "output" or "failure", and that S3 object."""
    names = {"output": "OutputLocation", "failure": "FailureLocation"}
    locations = {kind: accepted[name] for kind, name in names.items() if name in accepted}

    def look():
        for kind, location in locations.items():
            bucket, key = location.removeprefix("s3://").split("/", 1)
            with contextlib.suppress(s3.exceptions.NoSuchKey):
                return kind, s3.get_object(Bucket=bucket, Key=key)
        time.sleep(seconds / 1000)
        return None

    return wait_until(look, seconds)


class Duplex:
    """AWS's bidirectional client (Python 3.12), as plain calls with a deadline. Use it in `with`."""

    def __init__(self, seconds=20):
        from aws_sdk_sagemaker_runtime_http2 import client, models
        from aws_sdk_sagemaker_runtime_http2.config import AsyncSageMakerRuntimeHTTP2Config
        from smithy_http.aio.crt import AWSCRTHTTPClient

        self.models, self._seconds, self._runner = models, seconds, asyncio.Runner()
        # When a stream ends before its input does, a task of awscrt's fails, and nothing can await it.
        self._runner.get_loop().set_exception_handler(lambda *_: None)
        self._transport = AWSCRTHTTPClient()
        resolved = self._run(AsyncSageMakerRuntimeHTTP2Config.resolve(transport=self._transport, **_as_boto3_does()))
        self._client = client.AsyncSageMakerRuntimeHTTP2Client(resolved)

    def open(self, path=None, query=None, endpoint="any"):
        """Returns a stream for the other methods."""
        request = self.models.InvokeEndpointWithBidirectionalStreamInput(
            endpoint_name=endpoint, model_invocation_path=path, model_query_string=query
        )
        stream = self._run(self._client.invoke_endpoint_with_bidirectional_stream(request))
        self._run(stream.await_output())
        return stream

    def send(self, stream, data, **members):
        part = self.models.RequestPayloadPart(bytes_=data, **members)
        self._run(stream.input_stream.send(self.models.RequestStreamEventPayloadPart(part)))

    def end_input(self, stream):
        self._run(stream.input_stream.close())

    def receive(self, stream):
        """The next part, or None at a clean end."""
        event = self._run(stream.output_stream.receive())
        return event and event.value

    def _run(self, call):
        return self._runner.run(asyncio.wait_for(call, self._seconds))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._runner:
            self._run(self._transport.close())


def _as_boto3_does():
    """The bidirectional client knows fewer sources of credentials than boto3, and leaves out AWS's port."""
    session = boto3.Session()
    keys, region = session.get_credentials().get_frozen_credentials(), session.region_name
    real = f"https://runtime.sagemaker.{region}.amazonaws.com:8443"
    return {
        "endpoint_uri": os.environ.get("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME_HTTP2", real),
        "region": region,
        "aws_access_key_id": keys.access_key,
        "aws_secret_access_key": keys.secret_key,
        "aws_session_token": keys.token,
    }


class Weather:
    """In front of moto. `before` and `after` get the method and path of a call. They may wait, or give an error."""

    def __init__(self, app):
        self._app = app
        self._one_at_a_time = threading.Lock()  # moto checks a condition and writes in two steps
        self.clear()

    def clear(self):
        self.calls = []
        self.before = self.after = lambda method, path: None

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Request, Response

        environ["wsgi.input"] = io.BytesIO(Request(environ).get_data())
        call = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.calls.append(call)
        if not (error := self.before(*call)):
            with self._one_at_a_time:
                response = Response.from_app(self._app, environ, buffered=True)
            error = self.after(*call)
        if error:
            response = Response(f"<Error><Code>{error[1]}</Code></Error>", error[0])
        return response(environ, start_response)


@contextlib.contextmanager
def _serving(app):
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()


@contextlib.contextmanager
def moto_client(service):
    from moto.server import create_backend_app

    with _serving(create_backend_app(service)) as url:
        yield boto3.client(service, endpoint_url=url)


@contextlib.contextmanager
def local_s3():
    """Starts moto's server with the bucket BUCKET, and yields a boto3 client of it. `client.weather` spoils it."""
    from moto.server import create_backend_app

    weather = Weather(create_backend_app("s3"))
    with _serving(weather) as url, mock.patch.dict(os.environ, AWS_ENDPOINT_URL_S3=url):
        client = boto3.client("s3")
        client.create_bucket(Bucket=BUCKET)
        client.weather = weather
        yield client


@contextlib.contextmanager
def local_sagemaker(container_url, *, async_output=f"s3://{BUCKET}/async", **limits):
    """Runs `local` in a thread, and yields the variables that it has set. Every endpoint name works.

    `limits` are the fields of Limits: payload_bytes, timeout, stream_timeout and bidi_timeout.
    """
    app = create_app(str(container_url), Limits(**limits), async_output)
    loop, stop = uvloop.new_event_loop(), asyncio.Event()

    def run(server):
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(server.serve(app, stop.wait))

    with listening(0, 0) as server, mock.patch.dict(os.environ, server.environment):
        thread = threading.Thread(target=run, args=[server], daemon=True)
        thread.start()
        try:
            yield server.environment
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join(10)
