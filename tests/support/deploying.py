"""The values and helpers that the tests of deploy share."""

import json
import time

from typer.testing import CliRunner

from omni_sm_serve import aws
from omni_sm_serve.cli import app

ROLE, IMAGE = "arn:aws:iam::123456789012:role/serve", "registry.test/omni:1"
COMMAND = ["deploy", "tts", "--image", IMAGE, "--role", ROLE, "--model", "a/b", "--instance-type", "ml.g6.xlarge"]
NO_CAPACITY = "Unable to provision requested ML compute capacity due to InsufficientInstanceCapacity error."
ALL = {"Endpoint": ["tts"], "EndpointConfig": ["tts"], "Model": ["tts"]}
VPC = {"subnets": ["subnet-0a", "subnet-0b"], "security_groups": ["sg-0c"]}
TO_ZERO = {"async_output": "s3://b/out", "min_instances": 0, "max_instances": 3}
TOPIC = "arn:aws:sns:us-east-1:123456789012:done"
IN_ECR = "123456789012.dkr.ecr.us-east-1.amazonaws.com/omni"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
GROUP = "/aws/sagemaker/Endpoints/tts"


def deployment(**changes):
    usual = {"name": "tts", "image": IMAGE, "role": ROLE, "instance_types": ["ml.g6.xlarge"], "model": "a/b"}
    return aws.Deployment(**usual | changes)


def run(*arguments, **options):
    return CliRunner().invoke(app, list(arguments), **options)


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


def policies_of(clients):
    found = clients["application-autoscaling"].describe_scaling_policies(ServiceNamespace="sagemaker")
    return {policy["PolicyName"].removeprefix("omni-sm-serve-"): policy for policy in found["ScalingPolicies"]}


def alarms_of(clients):
    return clients["cloudwatch"].describe_alarms(AlarmNamePrefix="omni-sm-serve")["MetricAlarms"]


def push(clients, tag, kind=DOCKER_MANIFEST):
    """Puts a new image in ECR, and returns its URI by digest."""
    ecr = clients["ecr"]
    if not ecr.describe_repositories()["repositories"]:
        ecr.create_repository(repositoryName="omni")
    manifest = {"mediaType": kind, "layers": [{"digest": str(time.time_ns()), "size": 1}], "manifests": []}
    image = ecr.put_image(repositoryName="omni", imageManifest=json.dumps(manifest), imageTag=tag)["image"]
    return f"{IN_ECR}@{image['imageId']['imageDigest']}"
