"""Turns the settings into the engine's command line and environment."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from omni_sm_serve import models, plugin_api
from omni_sm_serve.engine import caches
from omni_sm_serve.errors import SettingsError
from omni_sm_serve.logs import log
from omni_sm_serve.settings import CPU_ENVIRONMENT, ONE_HOST_ENVIRONMENT, Settings

_REPORTER = "omni_sm_serve.engine.reporter.ProfileReporter"
# Read by `serve` itself, or handed over in another way.
TLS_FLAGS = frozenset({"ssl-keyfile", "ssl-certfile", "ssl-ca-certs", "ssl-cert-reqs", "ssl-ciphers"})
_NOT_PASSED = TLS_FLAGS | {
    "model",
    "host",
    "port",
    "omni",
    "api-key",
    "hf-token",
    "enable-lora",
    "lora-modules",
    "allowed-media-domains",
}
# Only an engine that takes --enable-lora takes these. Later ones refuse to start with them.
_LORA_FLAGS = frozenset(
    {"max-lora-rank", "max-loras", "lora-dtype", "fully-sharded-loras", "lora-target-modules", "default-mm-loras"}
)
# These take a JSON list as one value, or text that may begin with a bracket.
_TAKES_AS_WRITTEN = frozenset({"allowed-origins", "allowed-methods", "allowed-headers", "chat-template"})
# The gateway, be it AWS's or ours, is already in front of the engine.
_GATEWAYS = ("omni_sagemaker_serve.", "omni_sm_serve.SageMakerMiddleware")
_OF_SEVERAL_HOSTS = frozenset({"omni-master-address", "master-addr", "nnodes", "data-parallel-address", "ray-address"})
_SPARE_ADAPTERS = 4  # room for POST /adapters
_MAX_CACHED_ADAPTERS = 64
KEEP_ALIVE_SECONDS = 3600


@dataclass(frozen=True)
class Command:
    """Says how to start `vllm`. The `secrets` travel only in the environment, and the log masks them."""

    arguments: list[str]
    environment: dict[str, str]
    secrets: tuple[str, ...]
    # To be made before it starts: each link, and where it leads.
    links: dict[str, str] = field(default_factory=dict)


def engine_command(
    settings: Settings, *, port: int, version: str, scratch: str, environ: Mapping[str, str] = os.environ
) -> Command:
    if not settings.model:
        raise SettingsError(f"No model. Set SM_VLLM_MODEL or HF_MODEL_ID, or put one in {settings.model_dir}.")
    options = settings.engine_options
    if "uds" in options:
        raise SettingsError("SM_VLLM_UDS cannot be used: SageMaker connects to a TCP port. Set SM_VLLM_PORT.")
    model, links = settings.model, {}
    if folder := models.required_folder_name(model):
        options = {"served-model-name": model} | options
        model = f"{scratch}/{folder}"
        links[model] = os.path.abspath(settings.model)
    arguments = ["serve", model, "--omni", "--host", "127.0.0.1", "--port", str(port)]
    # The gateway logs each request, and the engine's lines would be mostly health probes.
    for flag, value in {"disable-uvicorn-access-log": "true", **options}.items():
        if flag in _LORA_FLAGS and not _takes_lora_flags(version):
            log.info("--%s is not passed on, as this engine has no use for it.", flag)
        elif flag not in _NOT_PASSED:
            arguments += translate(flag, value)
    if settings.media_domains:
        arguments += ["--allowed-media-domains", *settings.media_domains]
    arguments += [*_lora_arguments(settings, version), "--middleware", _REPORTER]
    environment = _environment(settings, version, scratch, environ)
    secrets = tuple(filter(None, [*settings.api_keys, environment.get("HF_TOKEN")]))
    return Command(arguments, environment, secrets, links)


def translate(flag: str, value: str) -> list[str]:
    """Returns the engine's arguments for one SM_VLLM_* variable."""
    name = flag.upper().replace("-", "_")
    if value.lower() == "true":
        return [f"--{flag}"]
    if value.lower() == "false":
        if not flag.startswith(("no-", "disable-")):
            log.info(
                "SM_VLLM_%s=false leaves --%s out, so the model's default applies. SM_VLLM_NO_%s=true switches a "
                "default off.",
                *(name, flag, name),
            )
        return []
    values = [value]
    if value.startswith("[") and flag not in _TAKES_AS_WRITTEN:
        try:
            values = [item if isinstance(item, str) else json.dumps(item) for item in json.loads(value)]
        except ValueError as error:
            raise SettingsError(f"SM_VLLM_{name} begins like a JSON list but is not one: {error}.") from None
    if flag == "middleware":
        return [word for item in values if not item.startswith(_GATEWAYS) for word in ("--middleware", item)]
    if any(item.startswith("-") for item in values):  # apart from its flag, the engine takes it for another flag
        if len(values) > 1:
            raise SettingsError(f"SM_VLLM_{name} cannot be used: in a list, no value may begin with '-'.")
        return [f"--{flag}={values[0]}"]
    return [f"--{flag}", *values] if values else []


def _takes_lora_flags(version: str) -> bool:
    """Says whether the engine takes --enable-lora. 0.28 needs it for autoregressive stages; later ones refuse it."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]] < [0, 29]


def _lora_arguments(settings: Settings, version: str) -> Iterator[str]:
    if not settings.enable_lora:
        return
    if _takes_lora_flags(version):  # not --lora-modules: the gateway has each adapter loaded once it has checked it
        yield "--enable-lora"
    # From 0.29, a flag that no stage owns stops start-up, so there the model must be known to be a diffusion one.
    owned = _takes_lora_flags(version) or os.path.isfile(f"{settings.model}/model_index.json")
    if owned and "max-cpu-loras" not in settings.engine_options:
        yield "--max-cpu-loras"
        yield str(max(settings.max_loras, min(len(settings.adapter_sources) + _SPARE_ADAPTERS, _MAX_CACHED_ADAPTERS)))


def _spans_hosts(settings: Settings) -> bool:
    options = settings.engine_options
    return settings.headless or "ray" in options.values() or not _OF_SEVERAL_HOSTS.isdisjoint(options)


def _environment(settings: Settings, version: str, scratch: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the engine's environment, in which the user's own variables win over our defaults."""
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "VLLM_LOGGING_COLOR": "0",
        "VLLM_RPC_BASE_PATH": scratch,  # its socket files go when the scratch directory does
        **({} if _spans_hosts(settings) else ONE_HOST_ENVIRONMENT),
        **(CPU_ENVIRONMENT if settings.cpu else {}),
        **caches.moved(environ),
    }
    if not environ.keys() & {"DO_NOT_TRACK", "VLLM_DO_NOT_TRACK"}:
        defaults["VLLM_NO_USAGE_STATS"] = "1"
    if not settings.video_folder:
        defaults["VLLM_OMNI_SERVER_STORAGE__PATH"] = f"{scratch}/videos"
        defaults["VLLM_OMNI_SERVER_STORAGE__FILE_TTL"] = str(settings.video_seconds)
    if settings.store:  # the engine then holds only copies of voices, whose number the gateway bounds
        defaults |= {"SPEAKER_SAMPLES_DIR": f"{scratch}/voices", "SPEAKER_MAX_UPLOADED": "1000000"}
    if settings.media_domains:
        defaults["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] = "0"  # the engine does not check where a redirect leads
    if settings.enable_lora and _takes_lora_flags(version):
        defaults["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"  # for POST /adapters; callers cannot reach those routes
    # The relay is the engine's only client, and has to know this one.
    environment = {**defaults, **environ, "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_SECONDS)}
    environment[plugin_api.SWITCH] = str(settings.fuse_lora).lower()
    environment[plugin_api.STAGES_SWITCH] = str(settings.guard_stages).lower()
    environment[plugin_api.GRAPHS_SWITCH] = settings.cuda_graphs
    if (plugins := environ.get("VLLM_PLUGINS")) is not None:  # the engine then loads only those listed
        environment["VLLM_PLUGINS"] = f"{plugins},{plugin_api.PLUGIN_NAME}"
    for name in ("SM_VLLM_API_KEY", "SM_VLLM_HF_TOKEN"):
        environment.pop(name, None)
    if settings.api_keys:
        environment["VLLM_API_KEY"] = settings.api_keys[0]
    token = settings.engine_options.get("hf-token", "true")
    if token.lower() not in ("true", "false"):  # "true" means the stored token, which is the default
        environment["HF_TOKEN"] = token
    return environment
