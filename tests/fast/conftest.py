"""The fast tier: the gateway and the relay, on real sockets, in front of a fake engine."""

import contextlib
import gc
import logging
import secrets
from unittest import mock

import pytest

from omni_sm_serve.aws import sdk
from omni_sm_serve.engine.relay import Relay
from omni_sm_serve.gateway.middleware import SupervisedGateway
from omni_sm_serve.logs import log
from omni_sm_serve.settings import Settings
from tests.support.adapters import write_adapter, write_safetensors
from tests.support.fake_engine import FakeEngine
from tests.support.sagemaker import BUCKET, local_s3, local_sagemaker
from tests.support.servers import Client, run_app, wait_until


def _freeze_the_heap():
    """Keeps the garbage collector off all that is loaded by now.

    A pass over moto and boto3 stops every thread for most of a second, which gateways in this process take for a stall.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _collected_modules():
    _freeze_the_heap()


@pytest.fixture(scope="session")
def _moto_modules():
    with local_s3():
        pass
    _freeze_the_heap()


@pytest.fixture
def engine():
    fake = FakeEngine()
    with run_app(fake) as fake.url:
        yield fake
        fake.gate.set()


@pytest.fixture
def model_dir(tmp_path):
    """A model with two blocks, and the adapters ink and oil."""
    folder = tmp_path / "model"
    shapes = {f"transformer_blocks.{index}.attn.to_q.weight": [8, 8] for index in range(2)}
    write_safetensors(folder / "transformer" / "diffusion_pytorch_model.safetensors", shapes)
    for name in ("ink", "oil"):
        write_adapter(folder / "adapters" / name)
    return folder


@pytest.fixture
def start(engine, model_dir):
    """`start(**variables)` gives a client of a gateway that is ready. Warm-up is off unless it is set."""
    with contextlib.ExitStack() as stack:

        def start(*, ready=True, upstream=None, busy=None, **variables):
            settings = Settings.from_env({"OMNI_SM_MODEL_DIR": str(model_dir), "OMNI_SM_WARMUP": "off", **variables})
            gateway = SupervisedGateway(Relay(upstream or engine.url), settings, busy)
            client = stack.enter_context(Client(stack.enter_context(run_app(gateway))))
            client.gateway = gateway
            if ready:
                wait_until(lambda: client.get("/ping").status_code == 200)
            return client

        yield start


@pytest.fixture
def client(start):
    return start()


@pytest.fixture
def logged(caplog, monkeypatch):
    """pytest's caplog, with our logger's records in it."""
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)
    return caplog


@pytest.fixture(scope="module")
def moto(_moto_modules):
    with local_s3() as client:
        yield client


@pytest.fixture(scope="module")
def s3(moto):
    """Also gives our client one session for all tests: each new one reads botocore's models again."""
    with mock.patch.object(sdk, "open_session", return_value=sdk.open_session(None)):
        yield moto


@pytest.fixture
def endpoint(client, s3):
    """The name of an endpoint in front of `client`."""
    with local_sagemaker(client.url):
        yield "any"


@pytest.fixture(params=["container", "endpoint"])
def target(request, client):
    return request.getfixturevalue("endpoint") if request.param == "endpoint" else client.url


@pytest.fixture
def bucket(moto):
    """`bucket.store` is an unused prefix. A call that fails is not retried after a pause, but at once."""
    moto.store = f"s3://{BUCKET}/{secrets.token_hex(4)}/store"
    moto.weather.clear()
    with mock.patch("botocore.retries.standard.ExponentialBackoff.delay_amount", return_value=0):
        yield moto
    moto.weather.clear()


@pytest.fixture(params=["s3", "directory"])
def location(request, tmp_path):
    """Of an empty store."""
    return request.getfixturevalue("bucket").store if request.param == "s3" else str(tmp_path / "store")


@pytest.fixture
def instance(request):
    """`instance(kind, store, **variables)` gives a client of a gateway with an engine of its own, `client.engine`."""
    with contextlib.ExitStack() as stack:
        start = request.getfixturevalue("start")

        def instance(kind, store, **variables):
            engine = kind()
            client = start(upstream=stack.enter_context(run_app(engine)), OMNI_SM_STORE=store, **variables)
            client.engine = engine
            return client

        yield instance
