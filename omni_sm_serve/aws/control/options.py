"""Defines the options of an endpoint, with the defaults that follow from them. `Deployment` adds their validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from omni_sm_serve import models
from omni_sm_serve.aws.sdk import LONGEST_CALL_SECONDS
from omni_sm_serve.models.family import Kind
from omni_sm_serve.protocol.cloudwatch import ENDPOINT_SETTING
from omni_sm_serve.settings import Settings, check_paths

MANY_INSTANCES_SETTING = "OMNI_SM_MANY_INSTANCES"
# The AWS CLI prefers the first, and boto3 reads only the second.
REGION_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION")
LONGEST_START_SECONDS = 3600
# This many requests of the largest size fit in the gateway at once, with room to spare.
_LARGEST_DEFAULT_CONCURRENCY = 8
# More would only wait in the gateway, where the wait counts against the request's hour and autoscaling cannot help.
_USUAL_CONCURRENCY = 4
# Autoregressive models serve many callers at once. A video's caller waits minutes for each one ahead.
_SCALE_TARGETS: dict[Kind | None, int] = {"speech": 8, "chat": 16, "video": 2}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Describes an endpoint. Its configuration and model get the same name. docs/deploying.md has each field."""

    name: str
    image: str
    role: str
    # SageMaker tries these in order. A model of the suite has a default.
    instance_types: Sequence[str] = ()
    # This is a model's id on the Hugging Face hub, or its short name in the suite.
    model: str | None = None
    # This S3 prefix or .tar.gz has the base model at its root, and adapters under adapters/.
    model_data: str | None = None
    # Results go under this S3 prefix. Setting it makes the endpoint asynchronous.
    async_output: str | None = None
    concurrency: int | None = None
    instance_count: int = 1
    startup_timeout: int = LONGEST_START_SECONDS
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    subnets: Sequence[str] = ()
    security_groups: Sequence[str] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    # This encrypts the volume, and async results unless they have a key of their own.
    kms_key: str | None = None
    results_kms_key: str | None = None
    network_isolation: bool = False
    # SageMaker notifies this topic of each async request's success or failure.
    sns_topic: str | None = None
    # Set both or neither. They switch autoscaling on.
    min_instances: int | None = None
    max_instances: int | None = None
    # Autoscaling keeps the open work on each instance near this.
    scale_target: float | None = None

    @property
    def types(self) -> list[str]:
        """Returns the instance types that were given, or else the one on which AWS runs the model."""
        preset = models.find_preset(self.model or "")
        return list(self.instance_types or ([preset.instance_type] if preset else []))

    def variables(self, region: Any = None) -> dict[str, Any]:
        """Returns the container's environment. `region` is its name, or a template's reference to it."""
        # By default the engine gives up on loading after 300 s, and on a video after 600 s.
        ours = dict.fromkeys(("SM_VLLM_INIT_TIMEOUT", "SM_VLLM_STAGE_INIT_TIMEOUT"), str(self.startup_timeout))
        ours |= {ENDPOINT_SETTING: self.name, **self._model_variables()}
        if region := next(filter(None, map(self.environment.get, REGION_VARIABLES)), region):
            ours |= dict.fromkeys(REGION_VARIABLES, region)
        if self.async_output:
            ours["VLLM_OMNI_VIDEO_SYNC_TIMEOUT"] = str(LONGEST_CALL_SECONDS)
        else:
            ours["OMNI_SM_REALTIME"] = "true"
        if max(self.instance_count, self.max_instances or 0) > 1:
            ours[MANY_INSTANCES_SETTING] = "true"
        return {**ours, **self.environment}

    def settings(self) -> Settings:
        """Returns the settings as the container will read them, without a warm-up file, which exists only there."""
        check_paths(variables := self.variables())
        if not variables.get("OMNI_SM_WARMUP", "").lstrip().startswith(("[", "{")):
            variables.pop("OMNI_SM_WARMUP", None)
        return Settings.from_env(variables)

    def instance_concurrency(self) -> int:
        """Returns the number of requests that keeps an instance busy. By default they all fit its queue."""
        if self.concurrency:
            return self.concurrency
        settings = self.settings()
        batch = settings.engine_options.get("max-num-seqs", "")
        useful = max(_USUAL_CONCURRENCY, 2 * int(batch) if batch.isdecimal() else 0)
        return min(useful, settings.max_queue + 1, _LARGEST_DEFAULT_CONCURRENCY)

    def work_per_instance(self) -> float:
        """Returns autoscaling's target. The default goes by the model's kind, as far as its name shows that."""
        names = map(self.variables().get, ("SM_VLLM_MODEL", "HF_MODEL_ID", "SM_VLLM_SERVED_MODEL_NAME"))
        kind = models.kind_of(filter(None, [*names, (self.model_data or "").rstrip("/").rpartition("/")[2]]))
        return self.scale_target or self.concurrency or _SCALE_TARGETS.get(kind) or self.instance_concurrency()

    def _model_variables(self) -> dict[str, str]:
        if not self.model:
            return {}
        if not (preset := models.preset_for_short_name(self.model)):
            return {"SM_VLLM_MODEL": self.model}
        # HF_MODEL_ID gives way to a base model in the artifact, such as `package` puts there.
        return {"HF_MODEL_ID" if self.model_data else "SM_VLLM_MODEL": preset.hub_id, **preset.settings}
