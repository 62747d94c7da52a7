"""Works out an update's model and configuration: those of the live endpoint, changed only in what the user names."""

import copy
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from omni_sm_serve import models
from omni_sm_serve.aws.control.calls import Parameters, artifact_uri, create_calls, model_data_source
from omni_sm_serve.aws.control.deployment import Deployment
from omni_sm_serve.aws.control.options import LONGEST_START_SECONDS, MANY_INSTANCES_SETTING, REGION_VARIABLES, Options
from omni_sm_serve.errors import DeploymentError, quoted

AUTOSCALING = "autoscaling"
_MODEL_VARIABLES = ("SM_VLLM_MODEL", "HF_MODEL_ID")
_RESULTS = ("config", "AsyncInferenceConfig", "OutputConfig")
# The options that --remove takes, and where each is kept.
_OPTIONS = {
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
# What these fields set. `options_of` gives them their defaults even where the endpoint has no such member.
_SET_BY = {
    "startup_timeout": (
        "ContainerStartupHealthCheckTimeoutInSeconds",
        "ModelDataDownloadTimeoutInSeconds",
        "SM_VLLM_INIT_TIMEOUT",
        "SM_VLLM_STAGE_INIT_TIMEOUT",
    ),
    "concurrency": ("MaxConcurrentInvocationsPerInstance",),
    "instance_count": (MANY_INSTANCES_SETTING,),
    "max_instances": (MANY_INSTANCES_SETTING,),
}
# The members of this one only make sense together.
_INDIVISIBLE = "ModelDataSource"

# The keys that lead to a member of a revision.
Place = tuple[str, ...]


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
        if url := container.pop("ModelDataUrl", None):  # the older spelling, which excludes the newer
            container.setdefault("ModelDataSource", model_data_source(url))
        if not config.get("EnableNetworkIsolation"):  # SageMaker describes it always, and takes it only for components
            config.pop("EnableNetworkIsolation", None)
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


def places_of(live: Revision, names: Sequence[str]) -> dict[str, Place]:
    """Returns where the revision has each of these options, variables and members of AWS's API."""
    parts = asdict(live)
    known = {place[-1]: place for place in sorted(_places(parts), key=len, reverse=True) if len(place) > 1}
    known |= {option: place for option, place in _OPTIONS.items() if _at(parts, *place)}
    if model := next(filter(None, map(known.get, _MODEL_VARIABLES)), None):
        known["model"] = model
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name := name.partition("=")[0], known, 1)
            options = ", ".join(["model", *_OPTIONS, AUTOSCALING])
            hint = f"Did you mean {near[0]}?" if near else f"It takes a variable's name, or {options}."
            raise DeploymentError(f"--remove finds no {quoted(name)} on the endpoint. {hint}")
    return {name: known[name] for name in names}


def without(revision: Revision, places: Iterable[Place]) -> Revision:
    parts = asdict(revision)
    for *parent, member in places:
        (_at(parts, *parent) or {}).pop(member, None)
    parts["container"].setdefault("Environment", {})
    return Revision(**parts)


def differences(one: Revision, other: Revision) -> set[Place]:
    """Returns the places of all members that differ, at every depth."""
    left, right = asdict(one), asdict(other)
    return {it for it in (*_places(left), *_places(right)) if len(it) > 1 and _at(left, *it) != _at(right, *it)}


def options_of(live: Revision, name: str, region: str, **more: Any) -> Options:
    """Returns the options that would give the revision, as far as validation and defaults need to know them."""
    parts, container, vpc = asdict(live), live.container, live.model.get("VpcConfig", {})
    results, results_key = _at(parts, *_RESULTS, "S3OutputPath"), _at(parts, *_OPTIONS["results-kms-key"])
    options = Options(
        name=name,
        image=container.get("Image", ""),
        role=live.model.get("ExecutionRoleArn", ""),
        instance_types=instance_types(live.variant),
        model_data=_at(container, "ModelDataSource", "S3DataSource", "S3Uri"),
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
    replaced = list(_MODEL_VARIABLES) if "model" in named else []
    if variables.keys() & REGION_VARIABLES:
        replaced += REGION_VARIABLES
    kept = {name: value for name, value in before.environment.items() if name not in replaced}
    _check_source(before, named)
    return Deployment(**vars(before) | dict(named) | {"environment": kept | variables})


def check_leftovers(live: Options, after: Options, named: Mapping[str, Any]) -> None:
    """Raises if a new model would get settings that may have been meant for the old one alone.

    The served name, for one, decides whether a model is taken for a distilled one.
    """
    old, new = (next(filter(None, map(it.variables().get, _MODEL_VARIABLES)), "") for it in (live, after))
    artifacts = {it.model_data and artifact_uri(it.model_data) for it in (live, after)}
    is_new_artifact = len(artifacts) > 1 and "SM_VLLM_MODEL" not in after.variables()
    suspect = {"SM_VLLM_SERVED_MODEL_NAME"} if old != new or is_new_artifact else set()
    if old != new and (preset := models.find_preset(old)):
        suspect |= preset.settings.keys() - (wanted.settings if (wanted := models.find_preset(new)) else {}).keys()
    if left := sorted(suspect & after.environment.keys() - named.get("environment", {}).keys()):
        raise DeploymentError(
            f"The model changes, and {', '.join(left)} may have been meant for the old one. Give each again with "
            f"--env, or add --remove {','.join(left)}."
        )


def merged(live: Revision, before: Options, after: Options, region: str, *, renewed: Iterable[Place]) -> Revision:
    """Returns the live revision with each member that differs between the calls of `before` and those of `after`.

    So whatever no option stands for stays as it is, also where it was set with another tool. The `renewed` members get
    the value that `deploy` gives them, if it gives one.
    """
    old, new = without(planned(before, region), renewed), planned(after, region)
    if before.types != after.types:  # the members for one type and for several exclude each other
        live, old = (without(it, [("variant", name) for name in _INSTANCE_MEMBERS]) for it in (live, old))
    return Revision(**_merge(asdict(live), asdict(old), asdict(new)))


def planned(options: Options, region: str) -> Revision:
    model, config, _ = create_calls(options, region).values()
    return Revision.of(model, config)


def to_fill(live: Revision, usual: Revision, named: Mapping[str, Any]) -> list[Place]:
    """Returns the members of `usual` that the live revision lacks and the update names. A new image gets them all.

    An older release or another tool has not set them, so even a default is a change.
    """
    parts = asdict(live)
    lacking = [it for it in _places(asdict(usual)) if it[-1] not in _INSTANCE_MEMBERS and _at(parts, *it) is None]
    wanted = {*named.get("environment", ()), *(member for name in named for member in _SET_BY.get(name, ()))}
    return [it for it in lacking if "image" in named or it[-1] in wanted]


def _merge(live: Parameters, old: Parameters, new: Parameters) -> Parameters:
    result = {name: value for name, value in live.items() if name in new or name not in old}
    for name, value in new.items():
        if value != old.get(name):
            is_divisible = isinstance(value, dict) and name != _INDIVISIBLE
            result[name] = _merge(live.get(name, {}), old.get(name, {}), value) if is_divisible else value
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


def _places(tree: Parameters, *prefix: str) -> Iterator[Place]:
    for name, value in tree.items():
        yield (*prefix, name)
        if isinstance(value, dict) and name != _INDIVISIBLE:
            yield from _places(value, *prefix, name)


def _at(tree: Any, *path: str) -> Any:
    for name in path:
        tree = (tree or {}).get(name)
    return tree
