"""deploy, update, delete, status and logs: SageMaker in memory behind botocore's API model, and the rest on moto."""

import contextlib
import itertools
import json
import signal
import time

import boto3
import moto.backends
import pytest
from botocore.client import BaseClient
from typer.testing import CliRunner

from omni_sm_serve import aws
from omni_sm_serve.aws.control import account, container_log
from omni_sm_serve.aws.control.commands import open_account
from omni_sm_serve.cli import app
from omni_sm_serve.errors import CapacityError, DeploymentError, OmniError
from omni_sm_serve.gateway.queue.admission import Admission
from omni_sm_serve.gateway.queue.backlog import Backlog
from omni_sm_serve.gateway.queue.budget import BodyBudget, ByteReservation
from omni_sm_serve.gateway.queue.policy import Ticket
from omni_sm_serve.settings import Settings
from tests.support.control_plane import ControlPlane
from tests.support.fake_engine import DIFFUSION
from tests.support.sagemaker import moto_client

ROLE, IMAGE = "arn:aws:iam::123456789012:role/serve", "registry.test/omni:1"
COMMAND = ["deploy", "tts", "--image", IMAGE, "--role", ROLE, "--model", "a/b", "--instance-type", "ml.g6.xlarge"]
NO_CAPACITY = "Unable to provision requested ML compute capacity due to InsufficientInstanceCapacity error."
ALL = {"Endpoint": ["tts"], "EndpointConfig": ["tts"], "Model": ["tts"]}
VPC = {"subnets": ["subnet-0a", "subnet-0b"], "security_groups": ["sg-0c"]}
TO_ZERO = {"async_output": "s3://b/out", "min_instances": 0, "max_instances": 3}
TOPIC = "arn:aws:sns:us-east-1:123456789012:done"
GROUP = "/aws/sagemaker/Endpoints/tts"


def deployment(**changes):
    usual = {"name": "tts", "image": IMAGE, "role": ROLE, "instance_types": ["ml.g6.xlarge"], "model": "a/b"}
    return aws.Deployment(**usual | changes)


def run(*arguments, **options):
    return CliRunner().invoke(app, list(arguments), **options)


@pytest.fixture(scope="module")
def clients():
    """Kept, as each new one reads botocore's models again."""
    with contextlib.ExitStack() as stack:
        services = ("sagemaker", "application-autoscaling", "cloudwatch", "logs")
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


def write_log(clients, stream, *messages, age=0):
    logs = clients["logs"]
    if not logs.describe_log_groups()["logGroups"]:
        logs.create_log_group(logGroupName=GROUP)
    if not logs.describe_log_streams(logGroupName=GROUP, logStreamNamePrefix=stream)["logStreams"]:
        logs.create_log_stream(logGroupName=GROUP, logStreamName=stream)
    events = [{"timestamp": int((time.time() - age) * 1000), "message": message} for message in messages]
    logs.put_log_events(logGroupName=GROUP, logStreamName=stream, logEvents=events)


def scaling_of(clients):
    scaling = clients["application-autoscaling"]
    targets = scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
    return [(target["MinCapacity"], target["MaxCapacity"]) for target in targets]


def test_deploy_sends_the_ladder_the_ami_and_the_time_outs(plane, clients):
    aws.deploy(deployment(instance_types=["ml.g6e.xlarge", "ml.g6.xlarge"]))
    assert plane.things["Endpoint"]["tts"]["EndpointStatus"] == "InService"
    model, config = plane.things["Model"]["tts"], plane.things["EndpointConfig"]["tts"]
    (variant,) = config["ProductionVariants"]
    assert variant["InstancePools"] == [
        {"InstanceType": "ml.g6e.xlarge", "Priority": 1},
        {"InstanceType": "ml.g6.xlarge", "Priority": 2},
    ]
    amis = clients["sagemaker"].meta.service_model.shape_for("ProductionVariantInferenceAmiVersion").enum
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
def test_async_endpoint_from_an_artifact(plane, given, source):
    wanted = deployment(model=None, model_data=given, async_output="s3://b/out/")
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
    policy = Admission.for_engine(DIFFUSION, settings, backlog, print).policy
    budget = BodyBudget(settings.max_body_bytes)
    for key in range(expected):
        ByteReservation(budget).add(settings.max_body_bytes)
        policy.arrive(Ticket(key, 0))
    assert policy.inside + backlog.total == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "a_b"}, "valid endpoint name"),
        ({"role": "serve"}, "role's ARN"),
        ({"model": None}, "Name the model"),
        ({"model": "s3://b/m"}, "--model-data"),
        ({"model": "./local/path"}, "on this machine"),
        ({"model": "~/models/wan"}, "on this machine"),
        ({"model": "tests/fast"}, "on this machine"),
        ({"model": "/usr"}, "on this machine"),
        ({"subnets": ["subnet-0a"]}, "both --subnet and --security-group"),
        (VPC | {"security_groups": ["default"]}, "such as sg-"),
        ({"tags": {"a;b": ""}}, "The tag"),
        ({"kms_key": ""}, "KMS key"),
        ({"sns_topic": TOPIC}, "only to an async"),
        ({"sns_topic": "done"}, "topic's ARN"),
        ({"network_isolation": True}, "cannot reach the hub"),
        ({"network_isolation": True, "model": "/opt/m", "environment": {"OMNI_SM_STORE": "s3://b"}}, "OMNI_SM_STORE"),
        ({"min_instances": 1}, "both --min-instances and --max-instances"),
        ({"min_instances": 3, "max_instances": 2}, "both --min-instances and --max-instances"),
        ({"min_instances": 0, "max_instances": 2}, "Only an async"),
        ({"min_instances": 1, "max_instances": 2, "instance_count": 3}, "over --max-instances"),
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


def test_dry_run_warns_of_g5_hides_secrets_and_calls_nothing(plane):
    more = ["--instance-type", "ml.g5.xlarge,ml.p5.48xlarge", "--env", "HF_TOKEN", "--dry-run"]
    done = CliRunner().invoke(app, COMMAND + more, env={"HF_TOKEN": "hidden"})
    assert json.loads(done.stdout)["CreateModel"]["PrimaryContainer"]["Environment"]["HF_TOKEN"] == "***"
    assert "sm_89" in done.stderr
    assert done.stderr.endswith("will not run on ml.g5.xlarge.\n")
    assert list(json.loads(run(*COMMAND, "--update", "--dry-run").stdout))[-1] == "UpdateEndpoint"
    assert plane.calls == []


def test_options_of_a_company_account(plane):
    options = (
        "--subnet subnet-0a,subnet-0b --security-group sg-0c --tag team=a=b --kms-key alias/ml --network-isolation"
    )
    sources = f"--model-data s3://b/m --async-output s3://b/out --sns-topic {TOPIC}"
    assert run(*COMMAND[:6], *COMMAND[8:], *options.split(), *sources.split()).exit_code == 0
    endpoint, config, model = (things["tts"] for things in plane.things.values())
    assert endpoint["Tags"] == config["Tags"] == model["Tags"] == [{"Key": "team", "Value": "a=b"}]
    assert model["VpcConfig"] == {"Subnets": ["subnet-0a", "subnet-0b"], "SecurityGroupIds": ["sg-0c"]}
    assert model["EnableNetworkIsolation"] is True
    results = config["AsyncInferenceConfig"]["OutputConfig"]
    assert config["KmsKeyId"] == results["KmsKeyId"] == "alias/ml"
    assert results["NotificationConfig"] == {"SuccessTopic": TOPIC, "ErrorTopic": TOPIC}


def test_async_endpoint_scales_to_zero_and_wakes_and_delete_removes_that(plane, clients):
    aws.deploy(deployment(**TO_ZERO))
    policies = clients["application-autoscaling"].describe_scaling_policies(ServiceNamespace="sagemaker")
    tracking, waking = policies["ScalingPolicies"]
    metric = tracking["TargetTrackingScalingPolicyConfiguration"]["CustomizedMetricSpecification"]
    assert (scaling_of(clients), metric["MetricName"]) == ([(0, 3)], "ApproximateBacklogSizePerInstance")

    def alarms():
        return clients["cloudwatch"].describe_alarms(AlarmNamePrefix="omni-sm-serve")["MetricAlarms"]

    assert [(it["MetricName"], it["AlarmActions"]) for it in alarms()] == [
        ("HasBacklogWithoutCapacity", [waking["PolicyARN"]])
    ]
    assert aws.delete("tts") == ["autoscaling", "endpoint", "endpoint configuration", "model"]
    assert scaling_of(clients) == alarms() == []


def test_endpoint_whose_autoscaling_is_refused_is_removed(plane, clients):
    plane.fail("PutScalingPolicy", "Not allowed.", code="AccessDeniedException")
    with pytest.raises(DeploymentError, match="Not allowed"):
        aws.deploy(deployment(min_instances=2, max_instances=3))
    assert (plane.names(), scaling_of(clients)) == ({}, [])


@pytest.mark.parametrize(("reason", "code"), [(NO_CAPACITY, 75), ("It did not pass the ping health check.", 1)])
def test_failed_endpoint_is_removed_and_only_capacity_has_its_own_exit_code(plane, reason, code):
    plane.ending = ("Failed", reason)
    done = run(*COMMAND)
    assert (done.exit_code, plane.names()) == (code, {})
    assert reason in done.stderr


def test_failed_deploy_shows_the_last_lines_of_its_own_container(plane, clients):
    write_log(clients, "AllTraffic/i-old", "of an earlier endpoint")
    time.sleep(0.01)
    plane.ending = ("Failed", "No ping.")
    with pytest.raises(DeploymentError, match="No container has written"):
        aws.deploy(deployment())
    plane.on_change = lambda: write_log(clients, "AllTraffic/i-new", *map(str, range(50)), "Out of \x1b[2Jmemory.")
    with pytest.raises(DeploymentError, match=r"last lines:\n  31\n(.|\n)*  49\n  Out of \ufffd.2Jmemory"):
        aws.deploy(deployment())


def test_quota_is_a_failure_and_what_was_made_is_removed(plane):
    plane.fail("CreateEndpoint", "The limit is 0 Instances.", code="ResourceLimitExceeded")
    with pytest.raises(DeploymentError, match="limit is 0") as caught:
        aws.deploy(deployment())
    assert (type(caught.value), plane.names()) == (DeploymentError, {})


def test_call_with_an_unknown_outcome_is_undone(plane):
    plane.fail("CreateModel", "", code="InternalFailure", status=500)
    with pytest.raises(DeploymentError, match="InternalFailure"):
        aws.deploy(deployment())
    assert plane.calls[-1] == "DeleteModel"


def test_deploy_waits_until_sagemaker_finds_what_it_has_just_created(plane):
    plane.fail("CreateEndpoint", 'Could not find endpoint configuration "tts".', 3)
    plane.on_change = lambda: plane.fail("DescribeEndpoint", 'Could not find endpoint "tts".', 3)
    aws.deploy(deployment())
    assert plane.names() == ALL


@pytest.mark.parametrize(("misses", "left"), [(account.LAG_POLLS + 3, {}), (1000, ALL)])
def test_endpoint_that_shows_late_is_removed_or_named(plane, misses, left):
    plane.on_change = lambda: plane.fail("DescribeEndpoint", 'Could not find endpoint "tts".', misses)
    with pytest.raises(DeploymentError, match="does not find it") as caught:
        aws.deploy(deployment())
    assert (plane.names(), "delete tts" in str(caught.value)) == (left, bool(left))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupted_deploy_waits_out_creating_and_removes_everything(plane, monkeypatch, number):
    signals = [number]
    monkeypatch.setattr(account, "pause", lambda: signals and signal.raise_signal(signals.pop()))
    assert (run(*COMMAND).exit_code, plane.names()) == (130, {})


def test_failed_clean_up_is_never_a_reason_to_skip(plane):
    plane.ending = ("Failed", NO_CAPACITY)
    plane.fail("DeleteEndpoint", "", code="AccessDeniedException")
    with pytest.raises(DeploymentError, match="omni-sm-serve delete tts --region us-east-1") as caught:
        aws.deploy(deployment())
    assert not isinstance(caught.value, CapacityError)


def test_existing_endpoint_is_left_alone(plane):
    assert run(*COMMAND, "--region", "eu-west-1").stdout.endswith("omni-sm-serve delete tts --region eu-west-1\n")
    with pytest.raises(DeploymentError, match=r"already exists. Add --update.*delete tts --region us-east-1"):
        aws.deploy(deployment())
    assert plane.names() == ALL


def test_delete_waits_before_and_after_and_may_run_again(plane, clients):
    for operation, parameters in deployment().requests().items():
        clients["sagemaker"]._make_api_call(operation, parameters)
    plane.fail("DeleteModel", "", code="InternalFailure", status=500)
    assert run("delete", "tts").exit_code == 1
    assert plane.names() == {"Model": ["tts"]}
    assert run("delete", "tts").stdout == "Removed tts from us-east-1: model.\n"


def test_delete_leaves_what_another_endpoint_uses(on_moto):
    sagemaker, messages = on_moto["sagemaker"], []
    sagemaker.create_model(**deployment().requests()["CreateModel"])
    variant = {
        "VariantName": "AllTraffic",
        "ModelName": "tts",
        "InitialInstanceCount": 1,
        "InstanceType": "ml.p3.2xlarge",
    }
    for config in ("tts", "theirs"):
        sagemaker.create_endpoint_config(EndpointConfigName=config, ProductionVariants=[variant])
    for endpoint, config in (("tts", "tts"), ("twin", "tts"), ("other", "theirs")):
        sagemaker.create_endpoint(EndpointName=endpoint, EndpointConfigName=config)
    assert aws.delete("tts", on_progress=messages.append) == ["endpoint"]
    assert "Leaving the endpoint configuration tts: the endpoint twin uses it" in messages
    assert aws.delete("twin", on_progress=messages.append) == ["endpoint"]
    assert "deploy did not make them" in messages[-1]
    assert aws.delete("tts") == ["endpoint configuration"]
    assert [model["ModelName"] for model in sagemaker.list_models()["Models"]] == ["tts"]


def test_delete_without_the_right_to_list_still_ends_the_cost(plane):
    aws.deploy(deployment())
    for operation in ("ListEndpoints", "ListEndpointConfigs", "DescribeScalableTargets"):
        plane.fail(operation, "Not allowed.", code="AccessDeniedException")
    done = run("delete", "tts")
    assert (done.exit_code, list(plane.names())) == (0, ["EndpointConfig", "Model"])
    assert "ListEndpoints" in done.stderr


@pytest.mark.parametrize("operation", ["DescribeScalableTargets", "DeleteAlarms", "DeregisterScalableTarget"])
def test_delete_ends_the_cost_whatever_autoscaling_says(plane, operation):
    aws.deploy(deployment(**TO_ZERO))
    plane.fail(operation, "Not now.")
    with pytest.raises(DeploymentError, match=r"is gone, but its autoscaling may be left.*Not now"):
        aws.delete("tts")
    assert plane.names() == {}


def test_missing_artifact_is_not_waited_for(plane):
    plane.fail("CreateModel", "Could not find model data at s3://b/m.")
    with pytest.raises(DeploymentError, match="model data"):
        aws.deploy(deployment(model_data="s3://b/m"))


def live(plane, name="tts"):
    """The model and the variant."""
    (variant,) = plane.things["EndpointConfig"][plane.things["Endpoint"][name]["EndpointConfigName"]][
        "ProductionVariants"
    ]
    return plane.things["Model"][variant["ModelName"]]["PrimaryContainer"], variant


@pytest.mark.parametrize("name", ["tts", "t" * 63])
def test_update_changes_the_endpoint_and_leaves_one_configuration_and_model(plane, name):
    command = [COMMAND[0], name, *COMMAND[2:]]
    run(*command, "--instance-count", "3", "--env", "OMNI_SM_STORE=s3://b/s")
    done = run(*command, "--update", "--image", "registry.test/omni:2", "--tag", "v=2")
    assert (done.exit_code, "drops OMNI_SM_STORE" in done.stderr) == (0, True)
    container, variant = live(plane, name)
    assert (container["Image"], variant["InitialInstanceCount"]) == ("registry.test/omni:2", 3)
    assert plane.tags == [{"Key": "v", "Value": "2"}]
    assert run(*command, "--update", "--instance-count", "1").exit_code == 0
    assert live(plane, name)[1]["InitialInstanceCount"] == 1
    assert [(len(names), len(names[0]) < 64) for names in plane.names().values()] == [(1, True)] * 3
    aws.delete(name)
    assert plane.names() == {}


def test_update_leaves_what_another_endpoint_uses(plane, clients):
    aws.deploy(deployment())
    clients["sagemaker"].create_endpoint(EndpointName="twin", EndpointConfigName="tts")
    aws.update(deployment())
    assert ["tts" in plane.things[kind] for kind in ("EndpointConfig", "Model")] == [True, True]


@pytest.mark.parametrize(
    ("ending", "said", "models"), [("InService", "rolled back", 1), ("UpdateRollbackFailed", "both configurations", 2)]
)
def test_rollback_is_a_failure(plane, clients, ending, said, models):
    aws.deploy(deployment())
    plane.ending, plane.on_change = (ending, "No ping."), lambda: write_log(clients, "AllTraffic/i-2", "Bad flag.")
    with pytest.raises(DeploymentError, match=f"{said}(.|\n)*Bad flag"):
        aws.update(deployment(image="registry.test/omni:2"))
    assert (live(plane)[0]["Image"], len(plane.things["Model"])) == (IMAGE, models)


def test_refused_update_leaves_nothing_and_an_interrupted_one_goes_on(plane, monkeypatch):
    aws.deploy(deployment())
    plane.fail("UpdateEndpoint", "The limit is 1 Instances.", code="ResourceLimitExceeded")
    with pytest.raises(DeploymentError, match="limit is 1"):
        aws.update(deployment())
    assert plane.names() == ALL
    with monkeypatch.context() as patch:
        patch.setattr(account, "pause", lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(DeploymentError, match="may go on"):
            aws.update(deployment())
    assert len(plane.things["Model"]) == 2
    aws.delete("tts")
    assert plane.names() == {}


@pytest.mark.parametrize(
    ("before", "said"), [(VPC, "--subnet"), ({"kms_key": "k"}, "--kms-key"), (TO_ZERO, "whether an endpoint is async")]
)
def test_update_does_not_drop_a_protection_or_change_the_kind(plane, before, said):
    with pytest.raises(DeploymentError, match="no endpoint named tts"):
        aws.update(deployment())
    aws.deploy(deployment(**before))
    with pytest.raises(DeploymentError, match=said):
        aws.update(deployment())
    assert plane.names() == ALL


@pytest.mark.parametrize("ending", [None, ("InService", "No ping.")])
def test_autoscaling_stands_aside_while_the_instance_type_changes(plane, clients, ending):
    aws.deploy(deployment(min_instances=2, max_instances=4))
    during = []
    plane.ending, plane.on_change = ending, lambda: during.append(scaling_of(clients))
    assert run(*COMMAND[:-1], "ml.g6e.xlarge", "--update").exit_code == bool(ending)
    assert (during, scaling_of(clients)) == ([[]], [(2, 4)])


def test_update_keeps_the_tags_and_names_what_it_drops(plane):
    said, to_s3 = [], {"async_output": "s3://b/out"}
    aws.deploy(deployment(**to_s3, tags={"team": "a", "v": "1"}, sns_topic=TOPIC, model_data="s3://b/m", concurrency=1))
    aws.update(deployment(**to_s3, tags={"v": "2"}), on_progress=said.append)
    assert "The update drops --concurrency, --model-data, --sns-topic" in said
    for (thing,) in (plane.things[kind].values() for kind in ("Model", "EndpointConfig")):
        assert thing["Tags"] == [{"Key": "team", "Value": "a"}, {"Key": "v", "Value": "2"}]


def test_target_of_autoscaling_changes_only_with_a_new_concurrency_that_went_live(plane, clients):
    def target():
        policies = clients["application-autoscaling"].describe_scaling_policies(ServiceNamespace="sagemaker")
        return policies["ScalingPolicies"][0]["TargetTrackingScalingPolicyConfiguration"]["TargetValue"]

    aws.deploy(deployment(**TO_ZERO, concurrency=1))
    aws.update(deployment(**TO_ZERO | {"max_instances": 4}))
    assert (target(), scaling_of(clients)) == (1, [(0, 4)])
    changed = deployment(async_output="s3://b/out", concurrency=8, instance_types=["ml.g6e.xlarge"])
    plane.ending = ("InService", "No ping.")
    with pytest.raises(DeploymentError, match="rolled back"):
        aws.update(changed)
    assert target() == 1
    plane.ending = None
    aws.update(changed)
    assert (target(), scaling_of(clients)) == (8, [(0, 4)])
    with pytest.raises(DeploymentError, match="over the 4 of its autoscaling"):
        aws.update(deployment(async_output="s3://b/out", instance_count=9), keep_instance_count=False)


def test_update_that_is_run_again_finishes_its_autoscaling(plane, clients):
    aws.deploy(deployment(async_output="s3://b/out"))
    plane.fail("PutMetricAlarm", "Not allowed.")
    with pytest.raises(DeploymentError, match="Not allowed"):
        aws.update(deployment(**TO_ZERO))
    del plane.faults["PutMetricAlarm"]
    aws.update(deployment(**TO_ZERO))
    assert len(clients["cloudwatch"].describe_alarms(AlarmNamePrefix="omni-sm-serve")["MetricAlarms"]) == 1


def test_autoscaling_that_cannot_be_set_again_hides_no_failure(plane):
    aws.deploy(deployment(min_instances=2, max_instances=4))
    plane.ending = ("UpdateRollbackFailed", "No ping.")
    plane.fail("RegisterScalableTarget", "Not in service.")
    with pytest.raises(DeploymentError, match=r"(?s)both configurations: No ping.*Autoscaling is off"):
        aws.update(deployment(instance_types=["ml.g6e.xlarge"]))


def test_status(plane):
    assert "no endpoint named tts" in str(run("status", "tts").exception)
    aws.deploy(deployment(**TO_ZERO, environment={"HF_TOKEN": "hidden"}))
    done = run("status", "tts")
    facts = {line[:15].strip(): line[16:] for line in done.stdout.splitlines()}
    assert (done.exit_code, "hidden" in done.stdout) == (0, False)
    assert facts.items() >= {"status": "InService", "instances": "1 running, 1 wanted", "model": "a/b"}.items()
    assert (facts["autoscaling"], facts["instance types"]) == ("0 to 3 instances", "ml.g6.xlarge")
    plane.things["Endpoint"]["tts"] |= {"EndpointStatus": "Failed", "FailureReason": "No ping."}
    done = run("status", "tts")
    assert (done.exit_code, "No ping." in done.stdout) == (1, True)


def test_logs_of_all_instances_and_following_repeats_nothing(on_moto, monkeypatch):
    monkeypatch.setattr(container_log, "FOLLOW_SECONDS", 0)
    assert "no log for tts" in str(run("logs", "tts").exception)
    write_log(on_moto, "AllTraffic/i-1", "long ago", age=7200)
    assert "--minutes" in run("logs", "tts").stderr
    write_log(on_moto, "AllTraffic/i-1", "first")
    assert [line.split(" ", 1)[1] for line in run("logs", "tts").stdout.splitlines()] == ["i-1 first"]
    following = container_log.lines(open_account("tts", None), "tts", time.time() - 60, follow=True)
    assert next(following).endswith("first")
    write_log(on_moto, "AllTraffic/i-2", "late", age=20)
    write_log(on_moto, "AllTraffic/i-1", "second")
    assert {line.split(" ", 1)[1] for line in itertools.islice(following, 2)} == {"i-2 late", "i-1 second"}


@pytest.mark.parametrize(("name", "value"), [("AWS_ENDPOINT_URL", "127.0.0.1:1"), ("AWS_SECRET_ACCESS_KEY", "")])
def test_broken_aws_configuration_gets_a_message(monkeypatch, name, value):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv(name, value)
    with pytest.raises(OmniError, match="AWS configuration cannot be used"):
        aws.delete("tts")


@pytest.mark.parametrize(
    ("changes", "realtime", "many"),
    [({}, True, False), ({"instance_count": 2}, True, True), (TO_ZERO, False, True)],
)
def test_container_is_told_what_kind_of_endpoint_it_serves(changes, realtime, many):
    wanted = deployment(**changes)
    settings = Settings.from_env(wanted.requests()["CreateModel"]["PrimaryContainer"]["Environment"])
    assert (settings.realtime, settings.many_instances) == (realtime, many)
    assert any("OMNI_SM_STORE" in warning for warning in wanted.warnings()) == many


@pytest.mark.parametrize("prefix", ["s3://b", "s3://b/models", "s3://b/models/tts/adapters"])
def test_callers_get_no_prefix_that_holds_the_model(prefix):
    with pytest.raises(DeploymentError, match="the model's data"):
        deployment(model_data="s3://b/models/tts", environment={"OMNI_SM_S3_PREFIXES": f"s3://c,{prefix}"})
    assert deployment(model_data="s3://b/models/tts", environment={"OMNI_SM_S3_PREFIXES": "s3://b/models/tts-media"})
