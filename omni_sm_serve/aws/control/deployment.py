"""Validates the options of an endpoint, so that a mistake shows at once and not after minutes on a GPU."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from omni_sm_serve import models, s3
from omni_sm_serve.aws import sdk
from omni_sm_serve.aws.control.calls import Parameters, artifact_uri, create_calls, secret_names
from omni_sm_serve.aws.control.options import LONGEST_START_SECONDS, Options
from omni_sm_serve.engine.command import translate
from omni_sm_serve.errors import DeploymentError, quoted
from omni_sm_serve.protocol import limits
from omni_sm_serve.settings import Settings

_PORT = 8080
_MAX_POOLS = 5
_MAX_CONCURRENCY = 1000
_BEFORE_SM_89 = ("g4dn", "g5", "p2", "p3", "p4d", "p4de")
_TAG_TEXT = r"[\w .:/=+@-]"
_MOST_TAGS = 50
_HUB_TOKENS = frozenset({"HF_TOKEN", "SM_VLLM_HF_TOKEN"})


@dataclass(frozen=True, kw_only=True)
class Deployment(Options):
    """Holds an endpoint's options, which it validates when it is made. It never calls AWS."""

    def __post_init__(self) -> None:
        self._check_names()
        self._check_sources()
        self._check_environment()
        self._check_numbers()
        _check_account_options(self, self.settings())

    def requests(self, region: str | None = None) -> dict[str, Parameters]:
        """Returns the parameters of CreateModel, CreateEndpointConfig and CreateEndpoint, in that order."""
        return create_calls(self, region)

    def warnings(self) -> list[str]:
        """Returns a warning for each choice that SageMaker accepts but that may not work."""
        found, settings = [], self.settings()
        if old := [kind for kind in self.types if kind.split(".")[1] in _BEFORE_SM_89]:
            found.append(
                f"AWS's vLLM-Omni 0.28 image, and any built on it, needs a GPU of sm_89 or newer (g6, g6e, p5 and "
                f"later). It will not run on {', '.join(old)}."
            )
        if settings.port != _PORT:
            found.append(f"SageMaker calls port {_PORT}, so a container on port {settings.port} never becomes healthy.")
        if settings.api_keys:
            found.append("SageMaker strips the Authorization header, so with an API key set every call gets a 401.")
        if settings.many_instances and not settings.store:
            found.append(
                "With several instances and no OMNI_SM_STORE, voice uploads and video jobs are refused, as each "
                "would exist on one instance only."
            )
        if self.concurrency and self.concurrency > limits.QUEUE_BODIES:
            each = limits.QUEUE_BODIES * settings.max_body_mb / self.concurrency
            found.append(
                f"At a concurrency of {self.concurrency}, the queue fills if requests average over {each:.3g} MB, "
                "and an async endpoint does not retry its 429. OMNI_SM_MAX_BODY_MB raises the queue's size."
            )
        return found + _account_warnings(self, settings)

    def _check_names(self) -> None:
        check_name(self.name)
        if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/\S+", self.role):
            raise DeploymentError(f"{quoted(self.role)} is not a role's ARN, arn:aws:iam::ACCOUNT:role/NAME.")
        if not re.fullmatch(r"\S+/\S+", self.image):
            raise DeploymentError(f"{quoted(self.image)} is not the URI of an image in ECR.")
        if not (kinds := self.types):
            raise DeploymentError("Give --instance-type. Only the suite's models have a default.")
        if isinstance(self.instance_types, str) or not 1 <= len(kinds) <= _MAX_POOLS or len(set(kinds)) < len(kinds):
            raise DeploymentError(f"Give a list of 1 to {_MAX_POOLS} different instance types.")
        for kind in kinds:
            if not re.fullmatch(r"ml\.[gp][\w-]+\.\w+", kind):
                raise DeploymentError(f"{quoted(kind)} is not a GPU instance type, such as ml.g6e.xlarge.")

    def _check_sources(self) -> None:
        named = self.environment.get("SM_VLLM_MODEL")
        if not (self.model or self.model_data or named or self.environment.get("HF_MODEL_ID")):
            raise DeploymentError("Name the model: a hub id (--model), an artifact in S3 (--model-data), or both.")
        if self.model and "://" in self.model:
            raise DeploymentError("--model takes a hub id. An artifact in S3 goes in --model-data.")
        if self.model:
            _check_model(self.model)
        if self.model and named and named != models.hub_id(self.model):
            raise DeploymentError("--model and SM_VLLM_MODEL name different models. Give only one of them.")
        for location in (self.model_data, self.async_output):
            if location is not None:
                s3.split(location)

    def _check_environment(self) -> None:
        variables = self.variables()
        for name, value in variables.items():
            if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name):
                raise DeploymentError(
                    f"{quoted(name)} is not a valid variable name. Use letters, digits and underscores, "
                    "and do not start with a digit."
                )
            if re.search(r"[\ud800-\udfff]", value):
                raise DeploymentError(f"The value of {name} is not UTF-8 text.")
            if len(value.encode()) > 1024:
                raise DeploymentError(f"{name} is over SageMaker's limit of 1,024 bytes for a variable.")
        if len(variables) > 100:
            raise DeploymentError(f"SageMaker takes at most 100 variables, and this deployment has {len(variables)}.")
        self._check_settings()

    def _check_settings(self) -> None:
        """Validates the container's settings now, as a bad one would otherwise fail only after minutes on a GPU."""
        from omni_sm_serve.protocol.routes import route_table  # slow to import, and only `deploy` needs it

        settings = self.settings()
        for flag, value in settings.engine_options.items():
            if value.startswith("["):
                translate(flag, value)
        route_table(settings)
        model_data = self.model_data and artifact_uri(self.model_data)
        for prefix in settings.s3_prefixes:
            if model_data and (model_data.startswith(prefix) or prefix.startswith(model_data)):
                raise DeploymentError(
                    f"OMNI_SM_S3_PREFIXES lets callers read and overwrite {prefix}, and so the model's data. Give "
                    "media a prefix of their own."
                )

    def _check_scaling(self) -> None:
        least, most = self.min_instances, self.max_instances
        if least is None and most is None:
            if self.scale_target is not None:
                raise DeploymentError("--scale-target needs autoscaling: give --min-instances and --max-instances.")
            return
        if self.scale_target is not None and not 0 < self.scale_target < math.inf:
            raise DeploymentError("--scale-target must be a number above 0.")
        if least is None or most is None or not 0 <= least <= most or not most:
            raise DeploymentError(
                "Autoscaling needs both --min-instances and --max-instances. The minimum must be 0 or more, and the "
                "maximum at least 1 and no less than the minimum."
            )
        if least == 0 and not self.async_output:
            raise DeploymentError("Only an async endpoint (--async-output) can go down to 0 instances.")
        if self.instance_count > most:
            raise DeploymentError("--instance-count is over --max-instances. Lower the count, or raise the maximum.")

    def _check_numbers(self) -> None:
        if self.instance_count < 1:
            raise DeploymentError("The instance count must be 1 or more.")
        if not 60 <= self.startup_timeout <= LONGEST_START_SECONDS:
            raise DeploymentError("SageMaker takes a start-up time-out of 60 to 3600 seconds.")
        self._check_scaling()
        if self.concurrency is None:
            return
        if not self.async_output:
            raise DeploymentError("--concurrency applies only to an async endpoint, which --async-output makes.")
        most = min(self.settings().max_queue + 1, _MAX_CONCURRENCY)
        if not 1 <= self.concurrency <= most:
            raise DeploymentError(
                f"The concurrency must be 1 to {most}: SageMaker allows {_MAX_CONCURRENCY}, and beyond "
                "OMNI_SM_MAX_QUEUE a request gets a 429, which an async endpoint does not retry."
            )


def _check_model(model: str) -> None:
    if models.preset_for_short_name(model):
        return
    if _is_on_this_machine(model):
        raise DeploymentError(
            f"--model takes a hub id, and the endpoint cannot read {quoted(model)} on this machine. Copy it with "
            "`omni-sm-serve package FOLDER s3://BUCKET/PREFIX`, and name that in --model-data. If the hub has that "
            "name too, use --env SM_VLLM_MODEL=NAME."
        )
    if "/" not in model:
        raise DeploymentError(
            f"{quoted(model)} is neither a hub id, OWNER/NAME, nor one of {', '.join(sorted(models.presets()))}."
        )


def _is_on_this_machine(model: str) -> bool:
    """Returns whether `model` is a local path. An absolute path may instead be one inside the container."""
    if os.path.isabs(model):
        return os.path.exists(model) and not model.startswith("/opt/ml/")
    return os.path.isdir(model) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model)


def check_name(name: str) -> None:
    if not sdk.is_endpoint_name(name):
        raise DeploymentError(f"{quoted(name)} is not a valid endpoint name. Use up to 63 letters, digits and hyphens.")


def _check_account_options(wanted: Deployment, settings: Settings) -> None:
    """Validates the options that company accounts often require: a VPC, isolation, tags, a key and a topic."""
    if wanted.subnets or wanted.security_groups:
        _check_ids(wanted.subnets, "--subnet", "subnet", 16)
        _check_ids(wanted.security_groups, "--security-group", "sg", 5)
    if len(wanted.tags) > _MOST_TAGS:
        raise DeploymentError(f"SageMaker takes at most {_MOST_TAGS} tags.")
    for key, value in wanted.tags.items():
        if not (re.fullmatch(f"(?!aws:){_TAG_TEXT}{{1,128}}", key) and re.fullmatch(f"{_TAG_TEXT}{{0,256}}", value)):
            raise DeploymentError(
                f"The tag {quoted(key)} cannot be used. A key has 1 to 128 characters and no aws: in front, and a "
                "value up to 256: letters, digits, spaces and _.:/=+-@"
            )
    for kms_key in (wanted.kms_key, wanted.results_kms_key):
        if kms_key is not None and not re.fullmatch(r"[a-zA-Z0-9:/_-]+", kms_key):
            raise DeploymentError(f"{quoted(kms_key)} is not a KMS key's id, ARN or alias.")
    if wanted.results_kms_key and not wanted.async_output:
        raise DeploymentError("--results-kms-key applies only to an async endpoint, which --async-output makes.")
    if wanted.sns_topic is not None:
        if not re.fullmatch(r"arn:aws[a-z-]*:sns:[a-z0-9-]+:\d{12}:[\w.-]+", wanted.sns_topic):
            raise DeploymentError(f"{quoted(wanted.sns_topic)} is not a topic's ARN, arn:aws:sns:REGION:ACCOUNT:NAME.")
        if not wanted.async_output:
            raise DeploymentError("--sns-topic applies only to an async endpoint, which --async-output makes.")
    if wanted.network_isolation:
        _check_isolation(wanted, settings)


def _account_warnings(wanted: Deployment, settings: Settings) -> list[str]:
    found = []
    for name in sorted(_HUB_TOKENS.intersection(secret_names(wanted.environment))):
        found.append(
            f"Anyone who may describe the model can read {name}. Put it in Secrets Manager, and give the secret's ARN "
            "as its value."
        )
    if wanted.kms_key:
        found.append(
            "Current GPU instances have local NVMe storage, which --kms-key does not encrypt, and AWS may refuse the "
            "key for them. --results-kms-key encrypts only async results."
        )
    if len(wanted.subnets) == 1:
        found.append("SageMaker asks for at least two subnets, in different zones.")
    if wanted.network_isolation and settings.s3_prefixes:
        found.append("With network isolation the container cannot reach OMNI_SM_S3_PREFIXES.")
    return found


def _check_ids(ids: Sequence[str], option: str, prefix: str, most: int) -> None:
    if isinstance(ids, str) or not 1 <= len(ids) <= most:
        raise DeploymentError(f"A VPC needs both --subnet and --security-group. Give 1 to {most} ids in {option}.")
    for given in ids:
        if not re.fullmatch(f"{prefix}-[0-9a-f]+", given):
            raise DeploymentError(f"{option} takes an id such as {prefix}-0a1b2c3d, not {quoted(given)}.")


def _check_isolation(wanted: Deployment, settings: Settings) -> None:
    from_hub = settings.explicit_model or (None if wanted.model_data else settings.hub_model)
    if from_hub and not from_hub.startswith("/"):
        raise DeploymentError("With --network-isolation the container cannot reach the hub. Use --model-data alone.")
    for name in _HUB_TOKENS:
        if wanted.environment.get(name, "").startswith("arn:"):
            raise DeploymentError(f"With --network-isolation the container cannot reach Secrets Manager. Drop {name}.")
    for name, place in settings.closed_places.items():
        if place.startswith(s3.SCHEME):
            raise DeploymentError(
                f"With --network-isolation the container cannot reach {name} in S3. Drop one of the two."
            )
