"""Checks of what company accounts ask of a deployment: a VPC, isolation, tags, a key, notifications."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from omni_sm_serve import s3
from omni_sm_serve.errors import DeploymentError, quoted
from omni_sm_serve.settings import Settings

if TYPE_CHECKING:
    from omni_sm_serve.aws.control.deployment import Deployment

_TAG_TEXT = r"[\w .:/=+@-]"
_MOST_TAGS = 50


def check(wanted: "Deployment", settings: Settings) -> None:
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
    if wanted.kms_key is not None and not re.fullmatch(r"[a-zA-Z0-9:/_-]+", wanted.kms_key):
        raise DeploymentError(f"{quoted(wanted.kms_key)} is not a KMS key's id, ARN or alias.")
    if wanted.sns_topic is not None:
        if not re.fullmatch(r"arn:aws[a-z-]*:sns:[a-z0-9-]+:\d{12}:[\w.-]+", wanted.sns_topic):
            raise DeploymentError(f"{quoted(wanted.sns_topic)} is not a topic's ARN, arn:aws:sns:REGION:ACCOUNT:NAME.")
        if not wanted.async_output:
            raise DeploymentError("--sns-topic applies only to an async endpoint, which --async-output makes.")
    if wanted.network_isolation:
        _check_isolation(wanted, settings)


def warnings(wanted: "Deployment", settings: Settings) -> list[str]:
    found = []
    if len(wanted.subnets) == 1:
        found.append("SageMaker asks for at least two subnets, in different zones.")
    if wanted.network_isolation and settings.s3_prefixes:
        found.append("With network isolation the container cannot reach OMNI_SM_S3_PREFIXES.")
    return found


def _check_ids(ids: Sequence[str], option: str, prefix: str, most: int) -> None:
    if isinstance(ids, str) or not 1 <= len(ids) <= most:
        raise DeploymentError(f"A VPC takes both --subnet and --security-group, and 1 to {most} of {option}.")
    for given in ids:
        if not re.fullmatch(f"{prefix}-[0-9a-f]+", given):
            raise DeploymentError(f"{option} takes an id such as {prefix}-0a1b2c3d, not {quoted(given)}.")


def _check_isolation(wanted: "Deployment", settings: Settings) -> None:
    from_hub = settings.explicit_model or (None if wanted.model_data else settings.hub_model)
    if from_hub and not from_hub.startswith("/"):
        raise DeploymentError("With --network-isolation the container cannot reach the hub. Use --model-data alone.")
    if (settings.store or "").startswith(s3.SCHEME):
        raise DeploymentError("With --network-isolation the container cannot reach OMNI_SM_STORE.")
