"""deploy --update, with its canary, and rollback."""

import copy
import json
import signal

import pytest

from omni_sm_serve import aws
from omni_sm_serve.aws import features
from omni_sm_serve.aws.control import account
from omni_sm_serve.errors import DeploymentError
from tests.support.deploying import (
    ALL,
    COMMAND,
    IMAGE,
    IN_ECR,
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
from tests.support.sagemaker import skip_without

UPDATE = ["deploy", "tts", "--update"]
TRACKING = "TargetTrackingScalingPolicyConfiguration"


@pytest.fixture(autouse=True)
def _current_sdk():
    skip_without(features.UPDATE)


def live(plane, name="tts"):
    """The model and the variant."""
    (variant,) = plane.things["EndpointConfig"][plane.things["Endpoint"][name]["EndpointConfigName"]][
        "ProductionVariants"
    ]
    return plane.things["Model"][variant["ModelName"]]["PrimaryContainer"], variant


@pytest.mark.parametrize("name", ["tts", "t" * 63])
def test_update_changes_the_endpoint_and_keeps_one_earlier_configuration_and_model(plane, name):
    command = [COMMAND[0], name, *COMMAND[2:]]
    run(*command, "--instance-count", "3", "--env", "OMNI_SM_STORE=s3://b/s")
    done = run(*command, "--update", "--image", "registry.test/omni:2", "--tag", "v=2")
    container, variant = live(plane, name)
    assert (done.exit_code, container["Environment"]["OMNI_SM_STORE"]) == (0, "s3://b/s")
    assert (container["Image"], variant["InitialInstanceCount"]) == ("registry.test/omni:2", 3)
    assert plane.tags == [{"Key": "v", "Value": "2"}]
    assert run(*command, "--update", "--instance-count", "1").exit_code == 0
    assert live(plane, name)[1]["InitialInstanceCount"] == 1
    assert [(len(names), len(names[0]) < 64) for names in plane.names().values()] == [(1, True), (2, True), (2, True)]
    aws.delete(name)
    assert plane.names() == {}


def test_update_leaves_what_another_endpoint_uses(plane, clients):
    aws.deploy(deployment())
    clients["sagemaker"].create_endpoint(EndpointName="twin", EndpointConfigName="tts")
    for number in range(2):
        aws.update(deployment(image=f"{IMAGE}.{number}"))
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
    ("options", "said"),
    [
        ("--async-output s3://b/out", "whether an endpoint is async"),
        ("--remove RoutingConfig", "the same value again"),
        ("--model-data s3://b/m", "Give that again to keep it beside --model-data, or add --remove model"),
        ("--remove OMNI_SM_STOR", "Did you mean OMNI_SM_STORE"),
        ("--remove OMNI_SM_STORE --env OMNI_SM_STORE=/s", "both --env and --remove"),
        ("--remove model", "Name the model"),
        ("--env OMNI_SM_MAX_QUEUE=many", "OMNI_SM_MAX_QUEUE"),
        ("--network-isolation", "cannot reach the hub"),
        ("--canary 51", "1 to 50"),
    ],
)
def test_update_that_cannot_be_meant_changes_nothing(plane, options, said):
    assert "no endpoint named tts" in str(run(*UPDATE).exception)
    aws.deploy(deployment(environment={"OMNI_SM_STORE": "s3://b/s"}))
    assert said in str(run(*UPDATE, *options.split()).exception)
    assert plane.names() == ALL


@pytest.mark.parametrize("ending", [None, ("InService", "No ping.")])
def test_autoscaling_stands_aside_while_the_instance_type_changes(plane, clients, ending):
    aws.deploy(deployment(min_instances=2, max_instances=4))
    during = []
    plane.ending, plane.on_change = ending, lambda: during.append(scaling_of(clients))
    assert run(*COMMAND[:-1], "ml.g6e.xlarge", "--update").exit_code == bool(ending)
    assert (during, scaling_of(clients)) == ([[]], [(2, 4)])


def parts(plane):
    """The live model and configuration, without what each update renews."""
    config = copy.deepcopy(plane.things["EndpointConfig"][plane.things["Endpoint"]["tts"]["EndpointConfigName"]])
    model = copy.deepcopy(plane.things["Model"][config["ProductionVariants"][0].pop("ModelName")])
    model["PrimaryContainer"]["Environment"].pop("PREVIOUS_REVISION", None)
    renewed = ("Name", "ModelArn", "ConfigArn", "CreationTime")
    return [{key: value for key, value in thing.items() if not key.endswith(renewed)} for thing in (model, config)]


def deploy_with_everything(plane):
    """Deploys with most options, and then sets more as another tool would."""
    variables = {"OMNI_SM_STORE": "s3://b/s", "OMNI_SM_REQUIRE_TENANT": "true", "SM_VLLM_INIT_TIMEOUT": "90"}
    more = {"sns_topic": TOPIC, "model_data": "s3://b/m", "concurrency": 1, "kms_key": "k", "startup_timeout": 600}
    types = ["ml.g6.xlarge", "ml.g6e.xlarge"]
    aws.deploy(deployment(**TO_ZERO, **VPC, **more, instance_types=types, environment=variables, tags={"team": "a"}))
    config = plane.things["EndpointConfig"]["tts"]
    config["MetricsConfig"] = {"EnableEnhancedMetrics": True}
    config["AsyncInferenceConfig"]["OutputConfig"] |= {"KmsKeyId": "theirs", "S3FailurePath": "s3://b/failed"}
    config["ProductionVariants"][0] |= {"ModelDataDownloadTimeoutInSeconds": 1200, "EnableSSMAccess": True}


def test_update_changes_only_what_is_named_and_a_dry_run_shows_that(plane):
    deploy_with_everything(plane)
    model, config = parts(plane)
    command = [*UPDATE, "--image", "registry.test/omni:2", "--env", "HF_TOKEN=hidden", "--tag", "v=2", "--kms-key", "k"]
    shown = json.loads(run(*command, "--dry-run").stdout)
    assert (plane.names(), shown["CreateEndpointConfig"]["MetricsConfig"]) == (ALL, config["MetricsConfig"])
    assert "hidden" not in str(shown)
    assert run(*command).exit_code == 0
    model["PrimaryContainer"]["Image"] = "registry.test/omni:2"
    model["PrimaryContainer"]["Environment"]["HF_TOKEN"] = "hidden"
    for thing in (model, config):
        thing["Tags"].append({"Key": "v", "Value": "2"})
    assert parts(plane) == [model, config]


def test_remove_takes_variables_options_and_members_that_were_set_elsewhere(plane, clients):
    deploy_with_everything(plane)
    names = "OMNI_SM_STORE,MetricsConfig,subnet,sns-topic,model-data,concurrency,SM_VLLM_INIT_TIMEOUT,autoscaling"
    assert run(*UPDATE, "--remove", names, "--remove", "kms-key").exit_code == 0
    model, config = parts(plane)
    gone = ("OMNI_SM_STORE", "MetricsConfig", "VpcConfig", "NotificationConfig", "ModelDataSource")
    assert [name for name in gone if name in str((model, config))] == scaling_of(clients) == []
    assert model["PrimaryContainer"]["Environment"]["SM_VLLM_INIT_TIMEOUT"] == "600"
    queue = config["AsyncInferenceConfig"]
    assert queue["ClientConfig"] == {"MaxConcurrentInvocationsPerInstance": 4}
    assert (config.get("KmsKeyId"), queue["OutputConfig"]["KmsKeyId"]) == (None, "theirs")


def test_named_options_carry_what_follows_from_them(plane):
    deploy_with_everything(plane)
    options = "--startup-timeout 900 --instance-type ml.p5.4xlarge --model flux2-klein --model-data s3://b/n.tar.gz"
    assert run(*UPDATE, *options.split()).exit_code == 0
    container, variant = live(plane)
    variables = container["Environment"]
    assert (variables["SM_VLLM_STAGE_INIT_TIMEOUT"], variables["SM_VLLM_INIT_TIMEOUT"]) == ("900", "90")
    assert ("SM_VLLM_MODEL" in variables, variables["HF_MODEL_ID"]) == (False, "black-forest-labs/FLUX.2-klein-4B")
    assert container["ModelDataSource"]["S3DataSource"]["CompressionType"] == "Gzip"
    assert (variant["InstanceType"], variant["ModelDataDownloadTimeoutInSeconds"]) == ("ml.p5.4xlarge", 900)


def test_endpoint_that_was_made_for_awss_image_moves_to_ours_and_back(plane, clients):
    sagemaker, variables = clients["sagemaker"], {"SM_VLLM_ENFORCE_EAGER": "true"}
    container = {"Image": "registry.test/aws:1", "ModelDataUrl": "s3://b/m.tar.gz", "Environment": variables}
    sagemaker.create_model(ModelName="theirs", ExecutionRoleArn=ROLE, PrimaryContainer=container)
    variant = {"VariantName": "AllTraffic", "ModelName": "theirs", "InitialInstanceCount": 1}
    variant |= {
        "InstancePools": [{"InstanceType": "ml.g6.xlarge", "Priority": 1}],
        "RoutingConfig": {"RoutingStrategy": "RANDOM"},
    }
    sagemaker.create_endpoint_config(EndpointConfigName="theirs", ProductionVariants=[variant])
    sagemaker.create_endpoint(EndpointName="tts", EndpointConfigName="theirs")
    plane.things["EndpointConfig"]["theirs"]["EnableNetworkIsolation"] = False
    done = run(*UPDATE, "--max-instances", "1", "--min-instances", "1", "--env", "A=1", "--dry-run")
    assert ("The update changes A\n" in done.stderr, "Isolation" in done.stdout) == (True, False)
    assert run(*UPDATE, "--image", IMAGE).exit_code == 0
    ours, now = live(plane)
    assert ours["Environment"].items() >= (variables | {"OMNI_SM_REALTIME": "true"}).items()
    assert ours["ModelDataSource"]["S3DataSource"]["S3Uri"] == "s3://b/m.tar.gz"
    assert now.items() >= (variant | {"ModelName": now["ModelName"]}).items()
    aws.rollback("tts")
    assert (live(plane)[0]["Environment"], live(plane)[1].keys()) == (variables, variant.keys())


def test_rollback_returns_once_to_the_last_configuration_with_todays_instances(plane):
    aws.deploy(deployment())
    assert "No earlier configuration" in str(run("rollback", "tts").exception)
    aws.update(deployment(image="registry.test/omni:2"))
    model, config = parts(plane)
    run(*UPDATE, "--image", "registry.test/omni:3", "--env", "OMNI_SM_MAX_QUEUE=1", "--instance-count", "2")
    assert "rolls back to" in run("status", "tts").stdout
    assert run("rollback", "tts").exit_code == 0
    model["PrimaryContainer"]["Environment"]["OMNI_SM_MANY_INSTANCES"] = "true"
    config["ProductionVariants"][0]["InitialInstanceCount"] = 2
    assert (parts(plane), len(plane.things["Model"])) == ([model, config], 1)
    assert "No earlier configuration" in str(run("rollback", "tts").exception)


def test_tag_that_has_moved_changes_the_image_only_where_it_is_named(plane, clients):
    pushed, tagged = [push(clients, "1")], f"{IN_ECR}:1"
    plane.resolve = lambda image: image if "@" in image else pushed[-1]
    aws.deploy(deployment(image=tagged))
    pushed.append(push(clients, "1"))
    for _ in range(2):  # the second changes nothing, and must not take the place of the first
        aws.update(deployment(image=tagged))
    aws.rollback("tts")
    assert live(plane)[0]["Image"] == pushed[0]
    aws.update(deployment(image=tagged))
    pushed.append(push(clients, "1"))
    run(*UPDATE, "--env", "A=b")
    assert live(plane)[0]["Image"] == pushed[1]


@pytest.mark.parametrize(("count", "kind"), [(1, "ALL_AT_ONCE"), (4, "CANARY")])
@pytest.mark.parametrize("ending", [None, ("InService", "Alarm went into ALARM state.")])
def test_canary_watches_the_new_configuration_and_leaves_no_alarm(plane, clients, count, kind, ending):
    aws.deploy(deployment(instance_count=count))
    during = []
    plane.ending, plane.on_change = ending, lambda: during.extend((alarms_of(clients), plane.names()["EndpointConfig"]))
    assert run(*UPDATE, "--canary", "25").exit_code == bool(ending)
    (alarms, (_, new)), policy = during, plane.deployment_config
    routing = policy["BlueGreenUpdatePolicy"]["TrafficRoutingConfiguration"]
    assert (routing["Type"], routing.get("CanarySize", {}).get("Value")) == (kind, 25 if count > 1 else None)
    assert policy["AutoRollbackConfiguration"]["Alarms"] == [{"AlarmName": it["AlarmName"]} for it in alarms]
    assert {"Name": "EndpointConfigName", "Value": new} in alarms[0]["Dimensions"]
    assert (alarms_of(clients), len(plane.things["Model"])) == ([], 1 if ending else 2)


def test_interrupted_canary_keeps_its_alarms_until_the_endpoint_is_deleted(plane, clients, monkeypatch):
    aws.deploy(deployment())
    with monkeypatch.context() as patch:
        patch.setattr(account, "pause", lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(DeploymentError, match="may go on"):
            aws.update(deployment(), canary=10)
    assert len(alarms_of(clients)) == 2
    aws.delete("tts")
    assert alarms_of(clients) == []


def test_update_keeps_tuned_autoscaling_adds_open_work_to_it_and_spares_a_users_own_policy(plane, clients):
    aws.deploy(deployment(min_instances=1, max_instances=3))
    scaling, load = clients["application-autoscaling"], policies_of(clients)["load"]
    place = {key: load[key] for key in ("ServiceNamespace", "ResourceId", "ScalableDimension")}
    tuned = {"PolicyType": load["PolicyType"], TRACKING: load[TRACKING] | {"TargetValue": 7, "ScaleInCooldown": 5}}
    scaling.delete_scaling_policy(**place, PolicyName="omni-sm-serve-work")  # as the last release left it
    scaling.put_scaling_policy(**place, **tuned, PolicyName=load["PolicyName"])
    run(*UPDATE)
    assert [policy[TRACKING]["TargetValue"] for policy in policies_of(clients).values()] == [7, 7]
    run(*UPDATE, "--scale-target", "3")
    assert policies_of(clients)["load"][TRACKING] == tuned[TRACKING] | {"TargetValue": 3}
    scaling.put_scaling_policy(**place, **tuned, PolicyName="own")
    assert "could not restore" in str(run(*UPDATE, "--instance-type", "ml.g6e.xlarge").exception)
    assert len(policies_of(clients)) == 3


def test_target_of_autoscaling_changes_only_with_a_new_concurrency_that_went_live(plane, clients):
    def target():
        (value,) = {policy[TRACKING]["TargetValue"] for policy in policies_of(clients).values() if TRACKING in policy}
        return value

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
    with pytest.raises(DeploymentError, match="over --max-instances"):
        aws.update(deployment(async_output="s3://b/out", instance_count=9), keep_instance_count=False)


def test_update_that_is_run_again_finishes_its_autoscaling(plane, clients):
    aws.deploy(deployment(async_output="s3://b/out"))
    plane.fail("PutMetricAlarm", "Not allowed.")
    with pytest.raises(DeploymentError, match="Not allowed"):
        aws.update(deployment(**TO_ZERO))
    del plane.faults["PutMetricAlarm"]
    aws.update(deployment(**TO_ZERO))
    assert len(alarms_of(clients)) == 1


def test_autoscaling_that_cannot_be_set_again_hides_no_failure(plane):
    aws.deploy(deployment(min_instances=2, max_instances=4))
    plane.ending = ("UpdateRollbackFailed", "No ping.")
    plane.fail("RegisterScalableTarget", "Not in service.")
    with pytest.raises(DeploymentError, match=r"(?s)both configurations: No ping.*Autoscaling is off"):
        aws.update(deployment(instance_types=["ml.g6e.xlarge"]))


@pytest.mark.parametrize(
    ("before", "options", "left"),
    [
        ({"model": "cosyvoice3"}, "--model flux2-klein", "SM_VLLM_TRUST_REMOTE_CODE"),
        ({"environment": {"SM_VLLM_SERVED_MODEL_NAME": "a/turbo"}}, "--model a/base", "SM_VLLM_SERVED_MODEL_NAME"),
        (
            {"model": "flux2-klein", "model_data": "s3://b/1", "environment": {"SM_VLLM_SERVED_MODEL_NAME": "klein"}},
            "--model-data s3://b/2 --remove model",
            "SM_VLLM_SERVED_MODEL_NAME",
        ),
    ],
)
def test_new_model_does_not_get_the_old_ones_settings_unasked(plane, before, options, left):
    aws.deploy(deployment(**before))
    assert f"add --remove {left}." in str(run(*UPDATE, *options.split()).exception)
    assert run(*UPDATE, *options.split(), "--remove", left).exit_code == 0
    assert left not in live(plane)[0]["Environment"]


def test_scaling_and_tags_alone_take_no_new_instances_and_a_new_count_keeps_the_rollback(plane, clients):
    aws.deploy(deployment(min_instances=1, max_instances=3))
    assert run(*UPDATE, "--scale-target", "6", "--max-instances", "5", "--tag", "a=b").exit_code == 0
    assert ("UpdateEndpoint" in plane.calls, scaling_of(clients), len(plane.tags)) == (False, [(1, 5)], 1)
    for options in (["--model", "a/bad"], ["--instance-count", "2"]):
        run(*UPDATE, *options)
    aws.rollback("tts")
    assert (live(plane)[0]["Environment"]["SM_VLLM_MODEL"], live(plane)[1]["InitialInstanceCount"]) == ("a/b", 2)


def test_new_type_never_gets_the_old_bounds_and_keeps_a_suspension(plane, clients, monkeypatch):
    aws.deploy(deployment(min_instances=4, max_instances=8))
    scaling, registered = clients["application-autoscaling"], []
    describe, register = scaling.describe_scalable_targets, scaling.register_scalable_target
    suspended = {"SuspendedState": {"DynamicScalingInSuspended": True}}
    monkeypatch.setattr(
        scaling,
        "describe_scalable_targets",
        lambda **it: {"ScalableTargets": [target | suspended for target in describe(**it)["ScalableTargets"]]},
    )
    monkeypatch.setattr(scaling, "register_scalable_target", lambda **it: registered.append(it) or register(**it))
    run(*UPDATE, "--instance-type", "ml.p5.4xlarge", "--min-instances", "1", "--max-instances", "2")
    assert [(it["MinCapacity"], it["SuspendedState"]) for it in registered] == [(1, suspended["SuspendedState"])]


def test_endpoint_at_zero_gets_an_instance_when_its_autoscaling_goes(plane, clients):
    aws.deploy(deployment(**TO_ZERO))
    plane.things["Endpoint"]["tts"]["ProductionVariants"][0] |= {"CurrentInstanceCount": 0, "DesiredInstanceCount": 0}
    assert run(*UPDATE, "--remove", "autoscaling").exit_code == 0
    (running,) = plane.things["Endpoint"]["tts"]["ProductionVariants"]
    assert (running["DesiredInstanceCount"], scaling_of(clients)) == (1, [])


@pytest.mark.parametrize(
    ("options", "member"),
    [
        ("--startup-timeout 3600", "ContainerStartupHealthCheckTimeoutInSeconds"),
        ("--concurrency 4", "MaxConcurrentInvocationsPerInstance"),
        ("--env VLLM_OMNI_VIDEO_SYNC_TIMEOUT=3600", "VLLM_OMNI_VIDEO_SYNC_TIMEOUT"),
        ("--instance-count 3", "OMNI_SM_MANY_INSTANCES"),
    ],
)
def test_default_that_is_named_reaches_an_endpoint_that_lacks_it(plane, options, member):
    aws.deploy(deployment(async_output="s3://b/out", instance_count=2))
    container, variant = live(plane)
    container["Environment"] = {"SM_VLLM_MODEL": "a/b"}
    del variant["ContainerStartupHealthCheckTimeoutInSeconds"]
    del plane.things["EndpointConfig"]["tts"]["AsyncInferenceConfig"]["ClientConfig"]
    assert run(*UPDATE, *options.split()).exit_code == 0
    assert (member in str(parts(plane)), "AWS_REGION" in str(parts(plane))) == (True, False)


def test_new_count_keeps_the_rollback_where_ecr_cannot_be_asked(plane):
    plane.resolve = lambda image: image if "@" in image else f"{IN_ECR}@sha256:{image[-1] * 64}"
    aws.deploy(deployment(image=f"{IN_ECR}:1"))
    for options in (["--image", f"{IN_ECR}:2"], ["--instance-count", "2"]):
        run(*UPDATE, *options)
    aws.rollback("tts")
    assert live(plane)[0]["Image"] == plane.resolve(f"{IN_ECR}:1")


def test_same_artifact_without_its_slash_is_no_new_model(plane):
    aws.deploy(deployment(model=None, model_data="s3://b/m", environment={"SM_VLLM_SERVED_MODEL_NAME": "mine"}))
    assert run(*UPDATE, "--model-data", "s3://b/m").exit_code == 0


def test_rollback_to_an_image_without_metrics_drops_the_policy_that_would_bar_scaling_in(plane, clients):
    aws.deploy(deployment(min_instances=1, max_instances=3, scale_target=7))
    del live(plane)[0]["Environment"]["OMNI_SM_ENDPOINT_NAME"]  # as the last release left it
    run(*UPDATE, "--image", "registry.test/omni:2")

    def drop_policies():  # AWS drops them with their target, and moto does not
        for policy in [] if scaling_of(clients) else policies_of(clients).values():
            place = {key: policy[key] for key in ("PolicyName", "ServiceNamespace", "ResourceId", "ScalableDimension")}
            clients["application-autoscaling"].delete_scaling_policy(**place)

    plane.on_change = drop_policies
    aws.rollback("tts")
    targets = {name: policy[TRACKING]["TargetValue"] for name, policy in policies_of(clients).items()}
    assert (targets, scaling_of(clients)) == ({"load": 7}, [(1, 3)])
