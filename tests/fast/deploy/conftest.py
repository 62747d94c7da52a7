"""SageMaker in memory behind botocore's API model, and the other services on moto."""

import contextlib
import signal

import boto3
import moto.backends
import pytest
from botocore.client import BaseClient

from omni_sm_serve.aws.control import account
from tests.support.control_plane import ControlPlane
from tests.support.sagemaker import moto_client


@pytest.fixture(scope="module")
def clients():
    """Kept, as each new one reads botocore's models again."""
    with contextlib.ExitStack() as stack:
        services = ("sagemaker", "application-autoscaling", "cloudwatch", "logs", "ecr")
        yield {name: stack.enter_context(moto_client(name)) for name in services}


@pytest.fixture
def on_moto(clients, monkeypatch):
    monkeypatch.setattr(boto3.session.Session, "client", lambda _, name, **__: clients[name])
    monkeypatch.setattr(account, "POLL_SECONDS", 0)
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield clients
    for service in clients:
        moto.backends.get_backend(service).reset()
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def plane(on_moto, monkeypatch):
    plane, original = ControlPlane(), BaseClient._make_api_call

    def call(client, operation, parameters):
        if client is on_moto["sagemaker"] or operation in plane.faults:
            return plane.answer(client.meta.service_model.operation_model(operation), parameters)
        return original(client, operation, parameters)

    monkeypatch.setattr(BaseClient, "_make_api_call", call)
    return plane
