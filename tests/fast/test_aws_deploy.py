"""deploy and delete against botocore's Stubber, which checks each call and reply against the real API model."""

import json
import signal
from datetime import UTC, datetime

import boto3
import pytest
from botocore.stub import Stubber
from typer.testing import CliRunner

from omni_sm_serve import aws
from omni_sm_serve.aws.control import lifecycle
from omni_sm_serve.cli import app
from omni_sm_serve.errors import CapacityError, DeploymentError, OmniError
from omni_sm_serve.gateway.queue.admission import Admission
from omni_sm_serve.gateway.queue.backlog import Backlog
from omni_sm_serve.gateway.queue.budget import BodyBudget, Share
from omni_sm_serve.gateway.queue.policy import Ticket
from omni_sm_serve.settings import Settings
from tests.support.fake_engine import DIFFUSION

ROLE, IMAGE = "arn:aws:iam::123456789012:role/serve", "registry.test/omni:1"
ARN = "arn:aws:sagemaker:us-east-1:123456789012:resource/tts"
COMMAND = ["deploy", "tts", "--image", IMAGE, "--role", ROLE, "--model", "a/b", "--instance-type", "ml.g6.xlarge"]
NO_CAPACITY = "Unable to provision requested ML compute capacity due to InsufficientInstanceCapacity error."
KINDS = {"endpoint": "Endpoint", "endpoint_config": "EndpointConfig", "model": "Model"}


def deployment(**changes):
    usual = {"name": "tts", "image": IMAGE, "role": ROLE, "instance_types": ["ml.g6.xlarge"], "model": "a/b"}
    return aws.Deployment(**usual | changes)


class Script(Stubber):
    """The calls that must be made, in order."""

    def missing(self, verb, *kinds):
        for kind in kinds:
            name = {f"{KINDS[kind]}Name": "tts"}
            self.add_client_error(f"{verb}_{kind}", "ValidationException", "Could not find it.", expected_params=name)

    def created(self, *kinds):
        self.missing("describe", *KINDS)
        for kind in kinds or reversed(KINDS):
            self.add_response(f"create_{kind}", {f"{KINDS[kind]}Arn": ARN})

    def statuses(self, *statuses, **more):
        times = dict.fromkeys(("CreationTime", "LastModifiedTime"), datetime.now(UTC))
        for status in statuses:
            endpoint = {"EndpointName": "tts", "EndpointArn": ARN, "EndpointStatus": status, **times, **more}
            self.add_response("describe_endpoint", endpoint, {"EndpointName": "tts"})

    def deleted(self, *kinds):
        for kind in kinds or KINDS:
            self.add_response(f"delete_{kind}", {}, {f"{KINDS[kind]}Name": "tts"})
            if kind == "endpoint":
                self.statuses("Deleting")
                self.missing("describe", kind)


@pytest.fixture(scope="module")
def sagemaker():
    return boto3.client("sagemaker", endpoint_url="http://127.0.0.1:1")


@pytest.fixture
def script(sagemaker, monkeypatch):
    monkeypatch.setattr(boto3.session.Session, "client", lambda *_, **__: sagemaker)
    monkeypatch.setattr(lifecycle, "_POLL_SECONDS", 0)
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGHUP)}
    with Script(sagemaker) as script:
        yield script
        script.assert_no_pending_responses()
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_deploy_sends_the_ladder_the_ami_and_the_time_outs(script):
    wanted = deployment(instance_types=["ml.g6e.xlarge", "ml.g6.xlarge"])
    model, config, endpoint = wanted.requests().values()
    script.missing("describe", *KINDS)
    script.add_response("create_model", {"ModelArn": ARN}, model)
    script.add_response("create_endpoint_config", {"EndpointConfigArn": ARN}, config)
    script.add_response("create_endpoint", {"EndpointArn": ARN}, endpoint)
    script.statuses("Creating", "Creating", "InService")
    aws.deploy(wanted)
    (variant,) = config["ProductionVariants"]
    assert variant["InstancePools"] == [
        {"InstanceType": "ml.g6e.xlarge", "Priority": 1},
        {"InstanceType": "ml.g6.xlarge", "Priority": 2},
    ]
    amis = script.client.meta.service_model.shape_for("ProductionVariantInferenceAmiVersion").enum
    assert variant["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1" in amis
    assert variant["ContainerStartupHealthCheckTimeoutInSeconds"] == 3600
    assert model["PrimaryContainer"]["Environment"]["SM_VLLM_MODEL"] == "a/b"
    assert "AsyncInferenceConfig" not in config


@pytest.mark.parametrize(
    ("given", "source"),
    [
        ("s3://b/wan", {"S3Uri": "s3://b/wan/", "S3DataType": "S3Prefix", "CompressionType": "None"}),
        ("s3://b/wan.tar.gz", {"S3Uri": "s3://b/wan.tar.gz", "S3DataType": "S3Object", "CompressionType": "Gzip"}),
    ],
)
def test_async_endpoint_from_an_artifact(script, given, source):
    wanted = deployment(model=None, model_data=given, async_output="s3://b/out/")
    script.created()
    script.statuses("InService")
    aws.deploy(wanted)
    model, config, _ = wanted.requests().values()
    assert model["PrimaryContainer"]["ModelDataSource"] == {"S3DataSource": source}
    assert model["PrimaryContainer"]["Environment"]["VLLM_OMNI_VIDEO_SYNC_TIMEOUT"] == "3600"
    assert config["AsyncInferenceConfig"]["OutputConfig"]["S3FailurePath"] == "s3://b/out/failures/"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, 4), ({"OMNI_SM_MAX_QUEUE": "0"}, 1), ({"SM_VLLM_MAX_NUM_SEQS": "16", "OMNI_SM_MAX_CONCURRENCY": "1"}, 8)],
)
def test_gateway_queue_holds_the_default_concurrency_of_the_largest_requests(variables, expected):
    config = deployment(async_output="s3://b", environment=variables).requests()["CreateEndpointConfig"]
    assert config["AsyncInferenceConfig"]["ClientConfig"]["MaxConcurrentInvocationsPerInstance"] == expected
    settings = Settings.from_env(variables)
    backlog = Backlog(settings.max_queue)
    policy = Admission.for_engine(DIFFUSION, settings, backlog).policy
    budget = BodyBudget(settings.max_body_bytes)
    for key in range(expected):
        Share(budget).add(settings.max_body_bytes)
        policy.arrive(Ticket(key, 0))
    assert policy.inside + backlog.count == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "a_b"}, "endpoint's name"),
        ({"role": "serve"}, "role's ARN"),
        ({"model": None}, "Name the model"),
        ({"model": "s3://b/m"}, "--model-data"),
        ({"model_data": "b/m"}, "not an S3 location"),
        ({"instance_types": ["g6.xlarge"]}, "not a GPU instance type"),
        ({"instance_types": [f"ml.g6.{n}xlarge" for n in range(6)]}, "1 to 5"),
        ({"startup_timeout": 10}, "60 to 3600"),
        ({"concurrency": 2}, "only to an async"),
        ({"async_output": "s3://b", "concurrency": 258}, "1 to 257"),
        ({"environment": {"OMNI_SM_MAX_QUEUE": "many"}}, "OMNI_SM_MAX_QUEUE='many'"),
        ({"environment": {"OMNI_SM_DEFAULT_ROUTE": "/v1/audio/speach"}}, "OMNI_SM_DEFAULT_ROUTE"),
        ({"environment": {"OMNI_SM_WARMUP": '{"route": "/v1/image", "body": {}}'}}, "OMNI_SM_WARMUP"),
        ({"environment": {"SM_VLLM_SERVED_MODEL_NAME": "[a"}}, "SM_VLLM_SERVED_MODEL_NAME"),
        ({"environment": {"A": "x" * 1025}}, "1,024 bytes"),
        ({"environment": {"A": "\udcff"}}, "not UTF-8"),
    ],
)
def test_bad_deployment_is_refused_before_any_call(changes, message):
    with pytest.raises(OmniError, match=message):
        deployment(**changes)


def test_warnings():
    assert deployment(environment={"OMNI_SM_WARMUP": "/opt/ml/model/warmup.json"}).warnings() == []
    assert deployment(environment={"OMNI_SM_DEFAULT_ROUTE": "/own", "OMNI_SM_EXTRA_ROUTES": "/own"}).warnings() == []
    assert "port 8080" in deployment(environment={"SM_VLLM_PORT": "8000"}).warnings()[0]
    assert "429" in deployment(async_output="s3://b", concurrency=11).warnings()[0]
    assert "401" in deployment(environment={"SM_VLLM_API_KEY": "k"}).warnings()[0]


def test_dry_run_warns_of_g5_hides_secrets_and_calls_nothing(script):
    more = ["--instance-type", "ml.g5.xlarge,ml.p5.48xlarge", "--env", "HF_TOKEN", "--dry-run"]
    done = CliRunner().invoke(app, COMMAND + more, env={"HF_TOKEN": "hidden"})
    assert json.loads(done.stdout)["CreateModel"]["PrimaryContainer"]["Environment"]["HF_TOKEN"] == "***"
    assert "sm_89" in done.stderr
    assert done.stderr.endswith("will not run on ml.g5.xlarge.\n")


@pytest.mark.parametrize(("reason", "code"), [(NO_CAPACITY, 75), ("It did not pass the ping health check.", 1)])
def test_failed_endpoint_is_removed_and_only_capacity_has_its_own_exit_code(script, reason, code):
    script.created()
    script.statuses("Creating", "Failed", "Failed", FailureReason=reason)
    script.deleted()
    done = CliRunner().invoke(app, COMMAND)
    assert done.exit_code == code
    assert reason in done.stderr


def test_quota_is_a_failure_and_what_was_made_is_removed(script):
    script.created("model", "endpoint_config")
    script.add_client_error("create_endpoint", "ResourceLimitExceeded", "The limit is 0 Instances.")
    script.deleted("endpoint_config", "model")
    with pytest.raises(DeploymentError, match="limit is 0") as caught:
        aws.deploy(deployment())
    assert not isinstance(caught.value, CapacityError)


def test_call_with_an_unknown_outcome_is_undone(script):
    script.missing("describe", *KINDS)
    script.add_client_error("create_model", "InternalFailure", http_status_code=500)
    script.deleted("model")
    with pytest.raises(DeploymentError, match="InternalFailure"):
        aws.deploy(deployment())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupted_deploy_waits_out_creating_and_removes_everything(script, monkeypatch, number):
    script.created()
    script.statuses("Creating", "Creating", "Creating", "InService")
    script.deleted()
    signals = [number]
    monkeypatch.setattr(lifecycle.time, "sleep", lambda _: signals and signal.raise_signal(signals.pop()))
    assert CliRunner().invoke(app, COMMAND).exit_code == 130


def test_failed_clean_up_is_never_a_reason_to_skip(script):
    script.created()
    script.statuses("Failed", "Failed", FailureReason=NO_CAPACITY)
    script.add_client_error("delete_endpoint", "AccessDeniedException")
    with pytest.raises(DeploymentError, match="omni-sm-serve delete tts --region us-east-1") as caught:
        aws.deploy(deployment())
    assert not isinstance(caught.value, CapacityError)


def test_existing_endpoint_is_left_alone(script):
    script.statuses("InService")
    with pytest.raises(DeploymentError, match=r"already exists.*delete tts --region us-east-1"):
        aws.deploy(deployment())


def test_delete_waits_before_and_after(script):
    script.statuses("Creating", "InService")
    script.add_response("delete_endpoint", {})
    script.statuses("InService", "Deleting")  # a read may lag behind
    script.missing("describe", "endpoint")
    script.deleted("endpoint_config", "model")
    done = CliRunner().invoke(app, ["delete", "tts"])
    assert done.stdout == "Removed tts from us-east-1: endpoint, endpoint configuration, model.\n"


def test_delete_finishes_a_partial_clean_up(script):
    script.missing("describe", "endpoint")
    script.missing("delete", "endpoint_config")
    script.deleted("model")
    assert aws.delete("tts") == ["model"]


def test_delete_leaves_a_configuration_of_another_name_and_says_so(script):
    script.statuses("InService", EndpointConfigName="shared")
    script.deleted("endpoint")
    script.missing("delete", "endpoint_config", "model")
    messages = []
    assert aws.delete("tts", on_progress=messages.append) == ["endpoint"]
    assert "Leaving the configuration shared" in messages[-1]


def test_delete_command_that_deploy_prints_names_the_region(script):
    script.created()
    script.statuses("InService")
    done = CliRunner().invoke(app, [*COMMAND, "--region", "eu-west-1"])
    assert done.stdout.endswith("omni-sm-serve delete tts --region eu-west-1\n")


@pytest.mark.parametrize(("name", "value"), [("AWS_ENDPOINT_URL", "127.0.0.1:1"), ("AWS_SECRET_ACCESS_KEY", "")])
def test_broken_aws_configuration_gets_a_message(monkeypatch, name, value):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv(name, value)
    with pytest.raises(OmniError, match="AWS configuration cannot be used"):
        aws.delete("tts")
