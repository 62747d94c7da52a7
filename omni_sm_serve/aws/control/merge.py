"""Works out an update's model and configuration: those of the live endpoint, changed only in what the user names."""

import copy
import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from omni_sm_serve.aws.control.calls import Parameters, create_calls, model_data_source
from omni_sm_serve.aws.control.deployment import Deployment
from omni_sm_serve.aws.control.options import LONGEST_START_SECONDS, REGION_VARIABLES, Options
from omni_sm_serve.errors import DeploymentError, quoted

AUTOSCALING = "autoscaling"
_RESULTS = ("config", "AsyncInferenceConfig", "OutputConfig")
# The options that --remove takes, and where each is kept.
_OPTIONS = {
    "model": ("container", "Environment", "SM_VLLM_MODEL"),
    "model-data": ("container", "ModelDataSource"),
    "subnet": ("model", "VpcConfig"),
    "security-group": ("model", "VpcConfig"),
    "network-isolation": ("model", "EnableNetworkIsolation"),
    "kms-key": ("config", "KmsKeyId"),
    "results-kms-key": (*_RESULTS, "KmsKeyId"),
    "sns-topic": (*_RESULTS, "NotificationConfig"),
    "concurrency": ("config", "AsyncInferenceConfig", "ClientConfig"),
}
_INSTANCE_MEMBERS = ("InstanceType", "InstancePools", "VariantInstanceProvisionTimeoutInSeconds")


@dataclass(frozen=True)
class Revision:
    """Holds the parameters of a model and of an endpoint configuration, without names and tags, in four flat parts."""

    model: Parameters
    container: Parameters
    config: Parameters
    variant: Parameters

    @classmethod
    def of(cls, model: Parameters, config: Parameters) -> Self:
        model, config = copy.deepcopy((model, config))
        (container,) = model.pop("Containers", None) or [model.pop("PrimaryContainer")]
        (variant,) = config.pop("ProductionVariants")
        for part in (model, config, variant):
            for member in ("ModelName", "EndpointConfigName", "Tags"):
                part.pop(member, None)
        container.setdefault("Environment", {})
        return cls(model, container, config, variant)

    @property
    def variables(self) -> dict[str, str]:
        variables: dict[str, str] = self.container["Environment"]
        return variables

    def calls(self, name: str) -> tuple[Parameters, Parameters]:
        """Returns the parameters of CreateModel and CreateEndpointConfig, for a pair of that name."""
        variants = [{"ModelName": name, **self.variant}]
        return (
            {"ModelName": name, "PrimaryContainer": self.container, **self.model},
            {"EndpointConfigName": name, "ProductionVariants": variants, **self.config},
        )


def instance_types(variant: Parameters) -> list[str]:
    pools = sorted(variant.get("InstancePools") or [variant], key=lambda pool: pool.get("Priority", 0))
    return [pool["InstanceType"] for pool in pools if "InstanceType" in pool]


def without(live: Revision, names: Sequence[str]) -> Revision:
    """Returns the revision without the options, variables and members of AWS's API that are named."""
    parts = asdict(live)
    places = {path[-1]: path for path in sorted(_paths(parts), key=len, reverse=True) if len(path) > 1}
    places |= {option: path for option, path in _OPTIONS.items() if _at(parts, *path)}
    for name in names:
        if name not in places:
            near = difflib.get_close_matches(name, places, 1)
            hint = (
                f"Did you mean {near[0]}?"
                if near
                else f"It takes a variable, or {', '.join([*_OPTIONS, AUTOSCALING])}."
            )
            raise DeploymentError(f"--remove finds no {quoted(name)} on the endpoint. {hint}")
        *parent, member = places[name]
        (_at(parts, *parent) or {}).pop(member, None)
    parts["container"].setdefault("Environment", {})
    if "AsyncInferenceConfig" in live.config and not _at(parts, *_RESULTS):
        raise DeploymentError("An update cannot make an endpoint realtime. Deploy it under a new name.")
    return Revision(**parts)


def options_of(live: Revision, name: str, region: str, **more: Any) -> Options:
    """Returns the options that would give the revision, as far as validation and defaults need to know them."""
    parts, container, vpc = asdict(live), live.container, live.model.get("VpcConfig", {})
    results, results_key = _at(parts, *_RESULTS, "S3OutputPath"), _at(parts, *_OPTIONS["results-kms-key"])
    options = Options(
        name=name,
        image=container.get("Image", ""),
        role=live.model.get("ExecutionRoleArn", ""),
        instance_types=instance_types(live.variant),
        model_data=_at(container, "ModelDataSource", "S3DataSource", "S3Uri") or container.get("ModelDataUrl"),
        async_output=results and results.removesuffix("/results/"),
        concurrency=_at(parts, *_OPTIONS["concurrency"], "MaxConcurrentInvocationsPerInstance"),
        startup_timeout=live.variant.get("ContainerStartupHealthCheckTimeoutInSeconds", LONGEST_START_SECONDS),
        subnets=vpc.get("Subnets", ()),
        security_groups=vpc.get("SecurityGroupIds", ()),
        results_kms_key=None if results_key == live.config.get("KmsKeyId") else results_key,
        network_isolation=live.model.get("EnableNetworkIsolation", False),
        **more,
    )
    derived = options.variables(region)
    return replace(options, environment={key: it for key, it in live.variables.items() if derived.get(key) != it})


def changed(before: Options, named: Mapping[str, Any]) -> Deployment:
    """Returns the options with the named ones in their place, validated. Variables are added to those there."""
    variables = named.get("environment", {})
    replaced = ["SM_VLLM_MODEL", "HF_MODEL_ID"] if "model" in named else []
    if variables.keys() & REGION_VARIABLES:
        replaced += REGION_VARIABLES
    kept = {name: value for name, value in before.environment.items() if name not in replaced}
    _check_source(before, named)
    return Deployment(**vars(before) | dict(named) | {"environment": kept | variables})


def merged(live: Revision, before: Options, after: Options, region: str) -> Revision:
    """Returns the live revision with each member that differs between the calls of `before` and those of `after`.

    So whatever no option stands for stays as it is, also where it was set with another tool.
    """
    old, new = (asdict(Revision.of(*list(create_calls(it, region).values())[:2])) for it in (before, after))
    parts = asdict(live)
    # Each of these has two spellings, which exclude each other.
    for member in _INSTANCE_MEMBERS:
        old["variant"].pop(member, None)
        (new if before.types == after.types else parts)["variant"].pop(member, None)
    if url := parts["container"].pop("ModelDataUrl", None):
        parts["container"]["ModelDataSource"] = model_data_source(url)
    return Revision(**_merge(parts, old, new))


def _merge(live: Parameters, old: Parameters, new: Parameters) -> Parameters:
    result = {name: value for name, value in live.items() if name in new or name not in old}
    for name, value in new.items():
        if isinstance(value, dict) and name != "ModelDataSource":  # whose members only make sense together
            result[name] = _merge(live.get(name, {}), old.get(name, {}), value)
        elif name not in live or value != old.get(name):
            result[name] = value
    return result


def _check_source(before: Options, named: Mapping[str, Any]) -> None:
    """Raises if a new source of the model could stand either beside the present one or in its place."""
    present = {"model": before.environment.get("SM_VLLM_MODEL"), "model_data": before.model_data}
    for new, other in (("model", "model_data"), ("model_data", "model")):
        if new in named and not present[new] and present[other] and other not in named:
            option = other.replace("_", "-")
            raise DeploymentError(
                f"The endpoint has --{option} {present[other]}. Give that again to keep it beside "
                f"--{new.replace('_', '-')}, or add --remove {option}."
            )


def _paths(tree: Parameters, *prefix: str) -> Iterator[tuple[str, ...]]:
    for name, value in tree.items():
        yield (*prefix, name)
        if isinstance(value, dict):
            yield from _paths(value, *prefix, name)


def _at(tree: Any, *path: str) -> Any:
    for name in path:
        tree = (tree or {}).get(name)
    return tree
