import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import tiers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_OWN_AWS_VARIABLES = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}

# Tests and their children see none of the developer's own settings, and reach nothing beyond loopback.
for name in list(os.environ):
    if name.startswith(("OMNI_SM_", "SM_VLLM_", "SAGEMAKER_", "AWS_")) or name in ("HF_MODEL_ID", "VLLM_API_KEY"):
        del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)
# A script's background job ignores SIGINT, and so would its children, but the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _our_modules():
    root = Path(__file__).parents[1]
    for file in sorted(root.glob("omni_sm_serve/**/*.py")):
        yield ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


# Our warnings are errors in servers and commands that tests start, too. This variable takes no patterns.
os.environ["PYTHONWARNINGS"] = ",".join([*(f"error:::{name}" for name in _our_modules()), "ignore::ResourceWarning"])


def pytest_configure(config):
    if not find_spec("vllm_omni"):  # with no engine in the process, every leak and every crashed thread is ours
        config.addinivalue_line("filterwarnings", "error::ResourceWarning")
        config.addinivalue_line("filterwarnings", "error::pytest.PytestWarning")


@pytest.hookimpl(tryfirst=True)  # before -m reads the markers
def pytest_collection_modifyitems(config, items):
    tier, model = config.getoption("--tier"), config.getoption("--model")
    chosen, others = [], []
    for item in items:
        if set(tiers.models_of(item)) & set(tiers.AUTOREGRESSIVE_MODELS):
            item.add_marker("autoregressive")
        is_chosen = tiers.is_in(tier, item) and (not model or model in tiers.models_of(item))
        (chosen if is_chosen else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


def pytest_addoption(parser):
    parser.addoption("--tier", choices=tiers.TIERS, default="full", help="run only the tests of this tier")
    parser.addoption("--model", metavar="NAME", help="run only the tests on this model's shared engine")
    parser.addoption("--both-stores", action="store_true", help="run each of tests/real/test_store.py on both kinds")
    parser.addoption("--screenshots", metavar="DIR", help="keep a picture of each test of the playground")
    group = parser.getgroup("aws", "aiming tests/real/test_sagemaker.py at your own AWS account")
    group.addoption("--aws-endpoint", metavar="NAME", help="an endpoint in service; choose its cases with -k")
    group.addoption("--aws-bucket", metavar="NAME", help="for async requests; the endpoint must be able to read it")
    group.addoption("--aws-adapter", metavar="NAME", help="an adapter of the endpoint's image model")


@pytest.fixture
def own_aws_account(request, monkeypatch):
    """Gives one test the developer's AWS variables in place of the dummies, and only under --aws-endpoint."""
    assert request.config.getoption("--aws-endpoint")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in _OWN_AWS_VARIABLES.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)  # it keeps the first credentials that it finds
