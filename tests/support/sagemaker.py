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
import os
import threading
from unittest import mock

import boto3

from omni_sm_serve.local.sagemaker.app import create_app
from omni_sm_serve.local.sagemaker.limits import Limits
from omni_sm_serve.local.sagemaker.server import listening

BUCKET = "media"


@contextlib.contextmanager
def local_s3():
    """Starts moto's server with the bucket BUCKET, and yields a boto3 client of it."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        with mock.patch.dict(os.environ, AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{server.server_port}"):
            client = boto3.client("s3")
            client.create_bucket(Bucket=BUCKET)
            yield client
    finally:
        server.shutdown()


@contextlib.contextmanager
def local_sagemaker(container_url, *, async_output=f"s3://{BUCKET}/async", **limits):
    """Runs `local` in a thread, and yields the variables that it has set. Every endpoint name works.

    `limits` are the fields of Limits: payload_bytes, timeout, stream_timeout and bidi_timeout.
    """
    app = create_app(str(container_url), Limits(**limits), async_output)
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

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
