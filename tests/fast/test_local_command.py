import contextlib
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from starlette.responses import StreamingResponse
from typer.testing import CliRunner

from omni_sm_serve.cli import app
from omni_sm_serve.errors import OmniError
from tests.support.fake_engine import opened
from tests.support.sagemaker import runtime_client


@pytest.fixture
def at_a_terminal():
    """Even if the tests run under nohup."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_printed_exports_lead_to_both_ports_and_a_signal_ends_it_in_mid_stream(
    engine, monkeypatch, at_a_terminal, number
):
    async def endless():
        yield b"first"
        engine.gate.clear()
        await opened(engine.gate)

    command = [sys.executable, "-m", "omni_sm_serve", "local", "--port", "0", "--container", engine.url]
    command += ["--payload-limit", "5"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            comment, *exports = (process.stdout.readline() for _ in range(4))
            assert comment.startswith("#")
            variables = dict(shlex.split(line)[1].split("=", 1) for line in exports)
            for name, value in variables.items():
                monkeypatch.setenv(name, value)

            trust = ssl.create_default_context(cafile=variables["SSL_CERT_FILE"])
            secure = f"{variables['AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME_HTTP2']}/endpoints/e/invocations"
            with httpx.Client(http2=True, verify=trust, trust_env=False) as client:
                reply = client.post(secure, content=b"123456")
            assert (reply.http_version, reply.status_code) == ("HTTP/2", 400)

            engine.reply("/invocations", StreamingResponse(endless()))
            body = runtime_client().invoke_endpoint_with_response_stream(EndpointName="e", Body=b"{}")["Body"]
            with contextlib.closing(body):
                events = iter(body)
                assert next(events)["PayloadPart"]["Bytes"] == b"first"
                process.send_signal(number)
                assert process.communicate(timeout=20) == ("", "")
        finally:
            process.kill()
    assert process.returncode == 0
    assert not Path(variables["SSL_CERT_FILE"]).exists()


def complaint(*arguments):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    error = CliRunner().invoke(app, ["local", *arguments]).exception
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert isinstance(error, OmniError)
    return str(error)


@pytest.mark.parametrize("url", ["localhost:8080", "http://127.0.0.1:8080/invocations", "http://127.0.0.1:99999", ""])
def test_unusable_container_url(url):
    assert "must look like http://" in complaint("--container", url)


def test_unusable_async_output():
    assert "s3://BUCKET/PREFIX" in complaint("--async-output", "/tmp/out")


@pytest.mark.parametrize("seconds", ["0", "nan"])
def test_unusable_time_limit(seconds):
    assert CliRunner().invoke(app, ["local", "--timeout", seconds]).exit_code == 2


def test_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--bidi-port" in complaint("--port", "0", "--bidi-port", str(taken.getsockname()[1]))


def test_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypercorn", None)
    assert re.search('needs hypercorn.* pip install .*"hypercorn<', complaint())
