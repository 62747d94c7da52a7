"""HF_TOKEN as the ARN of a secret."""

import json
import secrets

import boto3
import pytest
from starlette.responses import JSONResponse

from omni_sm_serve.doctor.configuration import check_configuration
from omni_sm_serve.engine import hub_token
from omni_sm_serve.engine.command import Command
from omni_sm_serve.engine.process import free_port
from omni_sm_serve.errors import SettingsError
from tests.support.fake_vllm import launched, serving
from tests.support.sagemaker import moto_client

TOKEN = "hf_PRIVATE"
ARN = "arn:aws:secretsmanager:eu-west-1:123456789012:secret:hub-AbCdEf"
URL = "AWS_ENDPOINT_URL_SECRETS_MANAGER"


@pytest.fixture(scope="module")
def service():
    with moto_client("secretsmanager") as client:
        yield boto3.client("secretsmanager", "eu-west-1", endpoint_url=client.meta.endpoint_url)


@pytest.fixture
def stored(service, monkeypatch):
    """`stored(text)` gives the ARN of a new secret, in another region than the default."""
    monkeypatch.setenv(URL, service.meta.endpoint_url)
    return lambda text: service.create_secret(Name=secrets.token_hex(4), SecretString=text)["ARN"]


def resolve(value):
    return hub_token.resolved(Command([], {"HF_TOKEN": value}, ("key", value)))


@pytest.mark.parametrize("secret", [f"{TOKEN}\n", {"token": TOKEN}, {"user": "me", "HF_TOKEN": TOKEN}])
def test_secret_is_plain_or_as_the_console_makes_it(stored, secret):
    command = resolve(stored(secret if isinstance(secret, str) else json.dumps(secret)))
    assert (command.environment, command.secrets) == ({"HF_TOKEN": TOKEN}, ("key", TOKEN))


@pytest.mark.parametrize("secret", ['{"a": "PRIVATE", "b": "PRIVATE"}', '{"a": "PRIVATE"', '["PRIVATE"]', "{}", " "])
def test_secret_without_a_token_is_refused_and_not_quoted(stored, secret):
    with pytest.raises(SettingsError, match="holds no token") as caught:
        resolve(stored(secret))
    assert "PRIVATE" not in str(caught.value)


def test_token_itself_is_left_alone_and_another_arn_is_refused():
    assert resolve(TOKEN).environment == {"HF_TOKEN": TOKEN}
    with pytest.raises(SettingsError, match="takes a token or arn:aws:secretsmanager"):
        resolve("arn:aws:ssm:eu-west-1:123456789012:parameter/hub")


def test_unreachable_service_is_explained(monkeypatch):
    monkeypatch.setenv(URL, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(SettingsError, match=r"Could not connect .* needs an endpoint or a NAT gateway"):
        resolve(ARN)


def test_engine_gets_the_token_and_the_region_and_the_log_has_no_token(stored, tmp_path, monkeypatch):
    arn = stored(TOKEN)
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    prelude = "import os; e = os.environ; print('got', e['HF_TOKEN'], e['HF_TOKEN'][::-1], e['AWS_DEFAULT_REGION'])"
    with (
        (tmp_path / "log").open("wb") as log,
        serving(tmp_path, log, prelude, SM_VLLM_HF_TOKEN=arn, AWS_REGION="us-west-2") as (process, _),
    ):
        process.terminate()
        process.wait(30)
    text = (tmp_path / "log").read_text()
    assert (f"got *** {TOKEN[::-1]} us-west-2" in text, TOKEN in text) == (True, False)


def test_denial_stops_start_up_with_the_words_of_aws(engine, tmp_path):
    words = "User: me is not authorized to perform: secretsmanager:GetSecretValue"
    engine.reply("/", JSONResponse({"__type": "AccessDeniedException", "Message": words}, 400))
    with (
        (tmp_path / "log").open("wb") as log,
        launched(tmp_path, log, HF_TOKEN=ARN, **{URL: engine.url}) as (process, _),
    ):
        assert process.wait(60) == 1
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert json.loads(line)["message"].startswith(f"HF_TOKEN could not be read from {ARN}.")
    assert words in line


def test_doctor_does_not_read_the_secret(engine, monkeypatch):
    monkeypatch.setenv(URL, engine.url)
    findings = list(check_configuration({"HF_MODEL_ID": "a/b", "SM_VLLM_HF_TOKEN": ARN}, "0.28.0", {}))
    assert ("HF_TOKEN='***'" in str(findings), engine.seen) == (True, [])
