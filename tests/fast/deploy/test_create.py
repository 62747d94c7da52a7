"""deploy, delete, status and logs."""

import itertools
import json
import signal
import time

import pytest
from botocore.exceptions import EndpointConnectionError
from typer.testing import CliRunner

from omni_sm_serve import aws, models
from omni_sm_serve.aws import features
from omni_sm_serve.aws.control import account, container_log
from omni_sm_serve.aws.control.commands import open_account
from omni_sm_serve.cli import app
from omni_sm_serve.errors import CapacityError, DeploymentError, OmniError
from omni_sm_serve.gateway.queue.admission import Admission
from omni_sm_serve.gateway.queue.backlog import Backlog
from omni_sm_serve.gateway.queue.budget import BodyBudget, ByteReservation
from omni_sm_serve.gateway.queue.policy import Ticket
from omni_sm_serve.settings import Settings
from tests.support.deploying import (
    ALL,
    COMMAND,
    IN_ECR,
    NO_CAPACITY,
    ROLE,
    TO_ZERO,
    TOPIC,
    VPC,
    alarms_of,
    deployment,
    policies_of,
    push,
    run,
    scaling_of,
    write_log,
)
from tests.support.fake_engine import DIFFUSION
from tests.support.sagemaker import skip_without


def test_deploy_sends_the_ladder_the_ami_and_the_time_outs(plane, clients):
    skip_without(features.POOLS)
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
        ({"instance_types": []}, "Give --instance-type"),
        ({"model": "flux2-klien"}, "flux2-klein"),
        ({"scale_target": 2}, "needs autoscaling"),
        (TO_ZERO | {"scale_target": float("nan")}, "above 0"),
        ({"results_kms_key": "k"}, "only to an async"),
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
    assert "will not run on ml.g5.xlarge.\n" in done.stderr
    assert "Secrets Manager" in done.stderr
    assert plane.calls == []


def test_options_of_a_company_account(plane):
    options = (
        "--subnet subnet-0a,subnet-0b --security-group sg-0c --tag team=a=b --kms-key alias/ml --network-isolation"
    )
    sources = f"--model-data s3://b/m --async-output s3://b/out --sns-topic {TOPIC}"
    assert run(*COMMAND[:6], *COMMAND[8:], *options.split(), *sources.split()).exit_code == 0
    endpoint, config, model = (things["tts"] for things in plane.things.values() if things)
    assert endpoint["Tags"] == config["Tags"] == model["Tags"] == [{"Key": "team", "Value": "a=b"}]
    assert model["VpcConfig"] == {"Subnets": ["subnet-0a", "subnet-0b"], "SecurityGroupIds": ["sg-0c"]}
    assert model["EnableNetworkIsolation"] is True
    results = config["AsyncInferenceConfig"]["OutputConfig"]
    assert config["KmsKeyId"] == results["KmsKeyId"] == "alias/ml"
    assert results["NotificationConfig"] == {"SuccessTopic": TOPIC, "ErrorTopic": TOPIC}


def test_async_endpoint_scales_to_zero_and_wakes_and_delete_removes_that(plane, clients):
    aws.deploy(deployment(**TO_ZERO))
    policies = policies_of(clients)
    metric = policies["load"]["TargetTrackingScalingPolicyConfiguration"]["CustomizedMetricSpecification"]
    assert (scaling_of(clients), metric["MetricName"]) == ([(0, 3)], "ApproximateBacklogSizePerInstance")
    assert [(it["MetricName"], it["AlarmActions"]) for it in alarms_of(clients)] == [
        ("HasBacklogWithoutCapacity", [policies["wake"]["PolicyARN"]])
    ]
    assert aws.delete("tts") == ["autoscaling", "endpoint", "endpoint configuration", "model"]
    assert scaling_of(clients) == alarms_of(clients) == []


def test_endpoint_whose_autoscaling_is_refused_is_removed(plane, clients):
    plane.fail("PutScalingPolicy", "Not allowed.", code="AccessDeniedException")
    with pytest.raises(DeploymentError, match="Not allowed"):
        aws.deploy(deployment(min_instances=2, max_instances=3))
    assert (plane.names(), scaling_of(clients)) == ({}, [])


@pytest.mark.parametrize(
    ("reason", "code"),
    [(NO_CAPACITY, 75), ("Request to service failed.", 75), ("It did not pass the ping health check.", 1)],
)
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
    plane.ending = ("Failed", "Request to service failed.")
    plane.on_change = lambda: write_log(clients, "AllTraffic/i-new", *map(str, range(50)), "Out of \x1b[2Jmemory.")
    with pytest.raises(DeploymentError, match=r"last lines:\n  31\n(.|\n)*  49\n  Out of \ufffd.2Jmemory"):
        aws.deploy(deployment())


def test_quota_is_a_failure_and_what_was_made_is_removed(plane):
    plane.fail("CreateEndpoint", "The limit is 0 Instances.", code="ResourceLimitExceeded")
    with pytest.raises(DeploymentError, match=r"limit is 0(.|\n)*Every type") as caught:
        aws.deploy(deployment())
    assert (type(caught.value), plane.names()) == (DeploymentError, {})


def test_call_with_an_unknown_outcome_is_undone(plane):
    plane.fail("CreateModel", "", code="InternalFailure", status=500)
    with pytest.raises(DeploymentError, match="InternalFailure"):
        aws.deploy(deployment())
    assert plane.calls[-1] == "DeleteModel"


def test_deploy_waits_until_sagemaker_finds_what_it_has_just_created(plane):
    plane.fail("CreateEndpoint", 'Could not find endpoint configuration "tts".', 3)
    plane.fail("CreateModel", f"Could not assume role {ROLE}.", 2)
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


def test_status(plane):
    assert "no endpoint named tts" in str(run("status", "tts").exception)
    aws.deploy(deployment(**TO_ZERO, environment={"HF_TOKEN": "hidden"}))
    done = run("status", "tts")
    facts = {line[:15].strip(): line[16:] for line in done.stdout.splitlines()}
    assert (done.exit_code, "hidden" in done.stdout) == (0, False)
    assert facts.items() >= {"status": "InService", "instances": "1 running, 1 wanted", "model": "a/b"}.items()
    assert (facts["autoscaling"], facts["instance types"]) == ("0 to 3 instances, with a target of 4", "ml.g6.xlarge")
    plane.faults["DescribeScalableTargets"] = [EndpointConnectionError(endpoint_url="https://scaling.test")]
    done = run("status", "tts")
    assert (done.exit_code, "autoscaling     unknown" in done.stdout) == (0, True)
    plane.faults.clear()
    plane.things["Endpoint"]["tts"] |= {"EndpointStatus": "Failed", "FailureReason": "No ping."}
    done = run("status", "tts")
    assert (done.exit_code, "No ping." in done.stdout) == (1, True)


def test_logs_of_all_instances_and_following_repeats_nothing(on_moto, monkeypatch):
    monkeypatch.setattr(container_log, "FOLLOW_SECONDS", 0)
    assert "no log for tts" in str(run("logs", "tts").exception)
    write_log(on_moto, "AllTraffic/i-1", "long ago", age=7200)
    assert "--minutes" in run("logs", "tts").stderr
    write_log(on_moto, "AllTraffic/i-1", '{"_aws":{"Timestamp":1}}', "first")
    assert [line.split(" ", 1)[1] for line in run("logs", "tts").stdout.splitlines()] == ["i-1 first"]
    following = container_log.lines(open_account("tts", None), "tts", time.time() - 3600, follow=True)
    assert next(following).endswith("first")
    write_log(on_moto, "AllTraffic/i-2", "late", age=1800)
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


def container_of(**changes):
    return deployment(**changes).requests("eu-west-1")["CreateModel"]["PrimaryContainer"]


def test_one_instance_type_needs_no_pools_and_works_on_stock_moto(on_moto):
    assert run(*COMMAND[:-1], "ml.g4dn.xlarge", "--min-instances", "1", "--max-instances", "2").exit_code == 0
    assert "ml.g4dn.xlarge" in run("status", "tts").stdout
    assert aws.delete("tts") == ["autoscaling", "endpoint", "endpoint configuration", "model"]


@pytest.mark.parametrize(
    ("option", "variable", "expected"),
    [([], "", "us-east-1"), ([], "eu-west-1", "eu-west-1"), (["--region", "ap-south-1"], "eu-west-1", "ap-south-1")],
)
def test_region_is_the_aws_clis_and_the_container_is_told_it_and_its_name(plane, option, variable, expected):
    assert run(*COMMAND, *option, env={"AWS_REGION": variable}).stdout.endswith(f"--region {expected}\n")
    variables = plane.things["Model"]["tts"]["PrimaryContainer"]["Environment"]
    assert variables["AWS_REGION"] == variables["AWS_DEFAULT_REGION"] == expected
    assert Settings.from_env(variables).endpoint_name == "tts"


def test_users_own_region_for_the_container_wins_under_both_names():
    assert container_of(environment={"AWS_DEFAULT_REGION": "us-west-2"})["Environment"]["AWS_REGION"] == "us-west-2"


def test_short_name_brings_its_settings_and_instance_and_gives_way_to_an_artifacts_model(tmp_path):
    wanted, hub_id = deployment(model="CosyVoice3", instance_types=[]), models.hub_id("cosyvoice3")
    assert wanted.requests()["CreateEndpointConfig"]["ProductionVariants"][0]["InstanceType"] == "ml.g6e.xlarge"
    assert wanted.variables().items() >= {"SM_VLLM_MODEL": hub_id, "SM_VLLM_TRUST_REMOTE_CODE": "true"}.items()
    assert "SM_VLLM_TRUST_REMOTE_CODE" not in deployment(model=hub_id).variables()
    variables = deployment(model="cosyvoice3", model_data="s3://b/m").variables() | {"OMNI_SM_MODEL_DIR": str(tmp_path)}
    (tmp_path / "adapters").mkdir()
    assert Settings.from_env(variables).model == hub_id
    (tmp_path / "config.json").touch()
    assert Settings.from_env(variables).model == str(tmp_path)


@pytest.mark.parametrize(
    ("changes", "target"),
    [
        ({}, 4),
        ({"model": "qwen3-tts-base"}, 8),
        ({"model": "Qwen/Qwen2.5-Omni-7B"}, 16),
        ({"model": None, "model_data": "s3://tts-team/wan-2.2/"}, 2),
        ({"model": "flux2-klein", "environment": {"SM_VLLM_MAX_NUM_SEQS": "4"}}, 8),
        ({"model": "wan2.1-t2v", "scale_target": 1.5}, 1.5),
    ],
)
def test_autoscaling_tracks_open_work_at_a_target_that_suits_the_model(plane, clients, changes, target):
    aws.deploy(deployment(**changes, min_instances=1, max_instances=3))
    load, work = (it["TargetTrackingScalingPolicyConfiguration"] for it in policies_of(clients).values())
    *inputs, result = work["CustomizedMetricSpecification"]["Metrics"]
    assert load["TargetValue"] == work["TargetValue"] == target
    assert [it["MetricStat"]["Metric"]["MetricName"] for it in inputs] == ["OpenWork", "OpenJobs"]
    assert result["Expression"].endswith(f"work < {target}, {target}, work)")


@pytest.mark.parametrize("kind", ["manifest", "index"])
def test_oci_image_is_refused_before_anything_is_made(plane, clients, monkeypatch, kind):
    found = {"imageDetails": [{"imageManifestMediaType": f"application/vnd.oci.image.{kind}.v1+json"}]}
    monkeypatch.setattr(clients["ecr"], "describe_images", lambda **_: found)
    with pytest.raises(DeploymentError, match=f"name={IN_ECR}:1,push=true,oci-mediatypes=false"):
        aws.deploy(deployment(image=f"{IN_ECR}:1"))
    assert plane.names() == {}


def test_docker_image_passes_and_one_that_cannot_be_checked_is_left_to_sagemaker(plane, clients):
    images, said = (push(clients, "latest"), IN_ECR, f"{IN_ECR}:absent", IN_ECR.replace("us-east-1", "eu-west-1")), []
    for number, image in enumerate(images):
        aws.deploy(deployment(name=f"e{number}", image=image), on_progress=said.append)
    unchecked, elsewhere = (line for line in said if "image" in line)
    assert ("not checked" in unchecked, "is in eu-west-1" in elsewhere) == (True, True)


def test_results_key_stands_alone_and_a_secrets_arn_is_no_secret():
    arn = "arn:aws:secretsmanager:us-east-1:123456789012:secret:hub-AbCdEf"
    wanted = deployment(async_output="s3://b/out", results_kms_key="alias/r", environment={"HF_TOKEN": arn})
    config = wanted.requests()["CreateEndpointConfig"]
    assert (config.get("KmsKeyId"), config["AsyncInferenceConfig"]["OutputConfig"]["KmsKeyId"]) == (None, "alias/r")
    assert wanted.warnings() == []
    assert "NVMe" in deployment(kms_key="k").warnings()[0]
    assert arn in run(*COMMAND, "--env", f"HF_TOKEN={arn}", "--dry-run").stdout


def test_log_is_read_past_empty_pages(plane, clients, monkeypatch):
    pages = {None: ([], "b"), "b": (["last"], "c"), "c": ([], "d"), "d": (["first"], "e"), "e": ([], "e")}

    def get_log_events(nextToken=None, **_):
        messages, token = pages[nextToken]
        return {"events": [{"message": message} for message in messages], "nextBackwardToken": token}

    monkeypatch.setattr(clients["logs"], "get_log_events", get_log_events)
    plane.ending, plane.on_change = ("Failed", "No ping."), lambda: write_log(clients, "AllTraffic/i-1", "unread")
    with pytest.raises(DeploymentError, match="last lines:\n  first\n  last\n"):
        aws.deploy(deployment())


def test_delete_leaves_a_model_that_a_component_uses_and_removes_an_endpoints_own_components(plane, clients):
    sagemaker, said = clients["sagemaker"], []
    aws.deploy(deployment())
    variant = {"VariantName": "v", "InstanceType": "ml.g6.xlarge", "InitialInstanceCount": 1}
    sagemaker.create_endpoint_config(EndpointConfigName="shared", ProductionVariants=[variant])
    sagemaker.create_endpoint(EndpointName="shared", EndpointConfigName="shared")
    open_account("shared", None).wait_until_stable("shared")
    for name, specification in (("base", {"ModelName": "tts"}), ("ink", {"BaseInferenceComponentName": "base"})):
        sagemaker.create_inference_component(
            InferenceComponentName=name, EndpointName="shared", VariantName="v", Specification=specification
        )
    assert aws.delete("tts", on_progress=said.append) == ["endpoint", "endpoint configuration"]
    assert "Leaving the model tts: the endpoint shared uses it" in said
    aws.delete("shared")
    assert plane.names() == {"Model": ["tts"]}
