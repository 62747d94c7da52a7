"""Plans an update or a rollback from what the endpoint is now. It reads from AWS, and changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omni_sm_serve.aws import features
from omni_sm_serve.aws.control import canary, merge, revisions
from omni_sm_serve.aws.control.account import AWS_ERRORS, Account, Description, is_denied
from omni_sm_serve.aws.control.calls import VARIANT, Parameters, tags_parameter
from omni_sm_serve.aws.control.deployment import Deployment
from omni_sm_serve.aws.control.image import check_image, still_names
from omni_sm_serve.aws.control.live_endpoint import LiveEndpoint
from omni_sm_serve.aws.control.merge import AUTOSCALING, Place, Revision
from omni_sm_serve.aws.control.options import MANY_INSTANCES_SETTING, Options
from omni_sm_serve.aws.control.revisions import Previous
from omni_sm_serve.aws.control.scaling import LiveScaling, Scaling
from omni_sm_serve.aws.control.scaling_calls import WORK, ScalingCalls, scaling_calls
from omni_sm_serve.errors import DeploymentError
from omni_sm_serve.protocol.cloudwatch import ENDPOINT_SETTING

_SCALING_OPTIONS = {"min_instances", "max_instances", "scale_target"}
_INSTANCE_COUNT = ("variant", "InitialInstanceCount")
# These follow the size of the fleet, which a rollback leaves as it is.
_SIZE = (_INSTANCE_COUNT, ("container", "Environment", MANY_INSTANCES_SETTING))


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Holds what an update will do."""

    live: LiveEndpoint
    # The name of the new model and configuration.
    name: str
    revision: Revision
    # It is false where only the autoscaling or the tags change, which takes no new instances.
    replaces_fleet: bool = True
    tags: Mapping[str, str]
    new_tags: Mapping[str, str] = field(default_factory=dict)
    canary_percent: int | None = None
    live_scaling: LiveScaling | None
    # SageMaker changes no instance type under autoscaling. A pause also drops the policies that no longer apply.
    pauses_scaling: bool
    # These calls restore the autoscaling of before, if `deploy` made all of it.
    old_scaling: ScalingCalls | None
    new_scaling: ScalingCalls | None = None
    removes_scaling: bool = False

    def calls(self) -> dict[str, Parameters]:
        """Returns the parameters of CreateModel, CreateEndpointConfig and UpdateEndpoint, in that order, if any."""
        if not self.replaces_fleet:
            return {}
        endpoint, tags = self.live.endpoint["EndpointName"], tags_parameter(self.tags)
        model, config = self.revision.calls(self.name)
        change: Parameters = {"EndpointName": endpoint, "EndpointConfigName": self.name}
        if self.canary_percent:
            count, alarms = self.revision.variant["InitialInstanceCount"], canary.alarm_names(endpoint)
            change["DeploymentConfig"] = canary.deployment_config(self.canary_percent, count, alarms)
        return {"CreateModel": model | tags, "CreateEndpointConfig": config | tags, "UpdateEndpoint": change}


class Planner:
    """Reads a live endpoint, and plans changes to it."""

    def __init__(self, account: Account, name: str) -> None:
        features.UPDATE.require()
        self._account = account
        self._name = name
        self._live = LiveEndpoint.read(account, name, account.wait_until_stable(name))
        if (status := self._live.endpoint["EndpointStatus"]) == "Failed":
            raise DeploymentError(f"The endpoint {name} is {status}. Delete it, and deploy it again.")
        self._revision = self._as_revision(self._live.config, self._live.model)
        self._previous = Previous.noted_in(self._revision.variables)
        self._revision.variables.pop(revisions.PREVIOUS, None)
        self._scaling = Scaling(account, name).current()
        self._instances = max(1, self._live.instances("Desired"))
        self._revision.variant["InitialInstanceCount"] = self._instances

    def update(self, named: Mapping[str, Any], remove: Sequence[str], canary_percent: int | None) -> Plan:
        """Plans an update that changes only the named fields of `Deployment`, and drops what `remove` names."""
        canary.check(canary_percent)
        removes_scaling = AUTOSCALING in remove
        if removes_scaling and named.keys() & {"min_instances", "max_instances"}:
            raise DeploymentError("--remove autoscaling contradicts --min-instances and --max-instances.")
        if both := named.get("environment", {}).keys() & remove:
            raise DeploymentError(f"{min(both)} is in both --env and --remove. Give only one of them.")
        removed = merge.places_of(self._revision, [name for name in remove if name != AUTOSCALING])
        after, revision = self._changed(named, removed, None if removes_scaling else self._scaling)
        changes = merge.differences(self._revision, revision)
        if stays := [name for name, place in removed.items() if place not in changes]:
            raise DeploymentError(f"{stays[0]} cannot be removed, as `deploy` would give it the same value again.")
        self._report(changes, after)
        self._note_previous(revision, image_is_named="image" in named)
        # An update that names nothing new is a way to restart, unless it is about the scaling or the tags.
        given = {name for name, value in named.items() if value not in ({}, self._name)}
        is_only_scaling = (given or removes_scaling) and given <= {*_SCALING_OPTIONS, "tags"} and not canary_percent
        stays_empty = removes_scaling and not self._live.instances("Desired")  # nothing else would start an instance
        return replace(
            self._plan(revision, named.get("tags", {}), removes_scaling=removes_scaling),
            replaces_fleet=not is_only_scaling or stays_empty or bool(changes - {_INSTANCE_COUNT}),
            canary_percent=canary_percent,
            new_scaling=self._new_scaling(_scaling_for(revision, after), named),
        )

    def rollback(self) -> Plan:
        """Plans a return to the configuration of before the last update, with today's number of instances."""
        if self._previous is None:
            raise DeploymentError(
                f"No earlier configuration of {self._name} is kept. Only `deploy --update` keeps one."
            )
        config, model = revisions.describe(self._account, self._previous.config)
        if not (config and model):
            raise DeploymentError(f"The earlier configuration {self._previous.config}, or its model, has been deleted.")
        revision = self._as_revision(config, model)
        revision.variables.pop(revisions.PREVIOUS, None)  # so that a second rollback cannot bring the fault back
        revision.variant["InitialInstanceCount"] = self._instances
        if max(self._instances, self._scaling.most if self._scaling else 0) > 1:
            revision.variables.setdefault(MANY_INSTANCES_SETTING, "true")
        image = self._previous.image
        if image and not still_names(self._account, revision.container["Image"], image):
            revision.container["Image"] = image
        plan, scaling = self._plan(revision, {}), self._scaling
        if scaling and scaling.is_all_ours and WORK in scaling.policies and ENDPOINT_SETTING not in revision.variables:
            calls = _scaling_for(revision, self._options(revision, scaling))
            return replace(plan, pauses_scaling=True, new_scaling=calls)
        return plan

    def _changed(
        self, named: Mapping[str, Any], removed: Mapping[str, Place], scaling: LiveScaling | None
    ) -> tuple[Deployment, Revision]:
        """Returns the options and the revision of after the update."""
        kept, region = merge.without(self._revision, removed.values()), self._account.region
        live, before = self._options(self._revision, scaling), self._options(kept, scaling)
        if bool(named.get("async_output", before.async_output)) != bool(live.async_output):
            raise DeploymentError("An update cannot change whether an endpoint is async. Deploy it under a new name.")
        after = merge.changed(before, self._implied(before, named) | dict(named))
        merge.check_leftovers(live, after, named)
        renewed = [*removed.values(), *merge.to_fill(kept, merge.planned(before, region), named)]
        revision = merge.merged(kept, before, after, region, renewed=renewed)
        revision.variant["InitialInstanceCount"] = max(after.instance_count, after.min_instances or 0)
        return after, revision

    def _report(self, changes: set[Place], after: Deployment) -> None:
        for warning in after.warnings():
            self._account.report(f"Warning: {warning}")
        if innermost := sorted(place[-1] for place in changes - {place[:-1] for place in changes}):
            self._account.report(f"The update changes {', '.join(innermost)}")

    def _new_scaling(self, calls: ScalingCalls | None, named: Mapping[str, Any]) -> ScalingCalls | None:
        """Returns the calls if the user asks for autoscaling, or if ours has to follow another change."""
        if not calls or named.keys() & _SCALING_OPTIONS:
            return calls
        if not (self._scaling and self._scaling.target):
            return None
        lacks_policy = any(policy["PolicyName"] not in self._scaling.policies for policy in calls.policies)
        return calls if lacks_policy or "concurrency" in named else None

    def _plan(self, revision: Revision, new_tags: Mapping[str, str], *, removes_scaling: bool = False) -> Plan:
        pauses = bool(self._scaling) and merge.instance_types(revision.variant) != self._live.instance_types
        is_ours = self._scaling and self._scaling.is_all_ours
        if pauses and not (is_ours or removes_scaling):
            raise DeploymentError(
                "SageMaker cannot change the instance type while autoscaling is on, and `deploy` could not restore "
                f"policies that it did not make. Update with --remove {AUTOSCALING}, and set them again afterwards."
            )
        return Plan(
            live=self._live,
            name=revisions.new_name(self._name),
            revision=revision,
            tags=self._tags() | dict(new_tags),
            new_tags=new_tags,
            live_scaling=self._scaling,
            pauses_scaling=pauses,
            old_scaling=_scaling_for(self._revision, self._options(self._revision, self._scaling)) if is_ours else None,
            removes_scaling=removes_scaling,
        )

    def _as_revision(self, config: Description, model: Description) -> Revision:
        variants = [variant["VariantName"] for variant in config.get("ProductionVariants", ())]
        if variants != [VARIANT] or not model or len(model.get("Containers", ())) > 1:
            raise DeploymentError(
                f"An update needs the endpoint's configuration and model, with one variant named {VARIANT}, one "
                "container and no inference components."
            )
        account = self._account
        return Revision.of(account.as_input("CreateModel", model), account.as_input("CreateEndpointConfig", config))

    def _options(self, revision: Revision, scaling: LiveScaling | None) -> Options:
        counts: dict[str, Any] = {"instance_count": self._instances}
        if scaling and scaling.most:
            counts |= {"min_instances": scaling.least, "max_instances": scaling.most, "scale_target": scaling.target}
        return merge.options_of(revision, self._name, self._account.region, **counts)

    def _implied(self, before: Options, named: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the changes that follow from the named ones."""
        most = named.get("max_instances", before.max_instances)
        implied: dict[str, Any] = {"instance_count": min(self._instances, most or self._instances)}
        if "concurrency" in named and before.scale_target == before.concurrency:  # so the target has followed it
            implied["scale_target"] = None
        return implied

    def _note_previous(self, revision: Revision, *, image_is_named: bool) -> None:
        """Notes in the revision what a rollback returns to, and keeps the running image unless another is named."""
        image, running = revision.container["Image"], self._live.running_image
        is_same_image = running and still_names(self._account, image, running)
        # Neither a command that is run twice nor a new count may push out the configuration of before.
        is_unchanged = merge.without(revision, _SIZE) == merge.without(self._revision, _SIZE)
        is_repeat = is_unchanged and (is_same_image or not image_is_named)
        if image_is_named:
            check_image(self._account, image)
        elif running and not is_same_image:
            revision.container["Image"] = running
        previous = (is_repeat and self._previous) or Previous(self._live.endpoint["EndpointConfigName"], running)
        revision.variables[revisions.PREVIOUS] = str(previous)

    def _tags(self) -> dict[str, str]:
        """Returns the endpoint's tags, as an account that requires tags also requires them on the new resources."""
        paginator = self._account.client("sagemaker").get_paginator("list_tags")
        pages = paginator.paginate(ResourceArn=self._live.endpoint["EndpointArn"])
        try:
            tags = {tag["Key"]: tag["Value"] for tag in pages.search("Tags") if tag}
        except AWS_ERRORS as error:
            if not is_denied(error):
                raise
            self._account.report(f"The new model and configuration get only the tags that are given. {error}")
            return {}
        if stack := tags.get("aws:cloudformation:stack-name"):
            self._account.report(f"Warning: the endpoint belongs to the stack {stack}, which will not know of this")
        return {key: value for key, value in tags.items() if not key.startswith("aws:")}


def _scaling_for(revision: Revision, options: Options) -> ScalingCalls | None:
    return scaling_calls(options, has_metrics=ENDPOINT_SETTING in revision.variables)
