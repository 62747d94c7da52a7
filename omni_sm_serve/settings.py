"""Parses all settings from the environment, once."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from omni_sm_serve import s3
from omni_sm_serve.errors import SettingsError
from omni_sm_serve.logs import log
from omni_sm_serve.plugin_api import CPU_SWITCH, JOB_SETTING, STALL_SETTING

_OURS = "OMNI_SM_"
_ENGINE = "SM_VLLM_"
_SECRETS = ("SM_VLLM_API_KEY", "VLLM_API_KEY")
# Where SageMaker mounts inference components and extra data channels.
_MODEL_MOUNTS = (Path("/opt/ml/models"), Path("/opt/ml/additional-model-data-sources"))
PATH_MAX = 4096
# The variables that take only paths, with what to do for files in S3.
_IN_ARTIFACT = "Put the file in the model's artifact."
_PATHS_ONLY = {
    **dict.fromkeys(("OMNI_SM_LORA_DIRS", "SM_VLLM_LORA_MODULES"), "OMNI_SM_ADAPTERS takes adapters in S3."),
    **dict.fromkeys(("OMNI_SM_MODEL_DIR", "SM_VLLM_DOWNLOAD_DIR"), "deploy's --model-data takes a model in S3."),
    **dict.fromkeys(("OMNI_SM_HOOKS", "OMNI_SM_WARMUP", "SM_VLLM_LORA_PATH", "SM_VLLM_CHAT_TEMPLATE"), _IN_ARTIFACT),
    **dict.fromkeys(("SM_VLLM_DEPLOY_CONFIG", "SM_VLLM_STAGE_CONFIGS_PATH", "SM_VLLM_CONFIG"), _IN_ARTIFACT),
    **dict.fromkeys(
        ("VLLM_OMNI_SERVER_STORAGE__PATH", "VLLM_OMNI_STORAGE_PATH", "SPEAKER_SAMPLES_DIR"),
        "OMNI_SM_STORE keeps voices and videos in S3.",
    ),
    "SM_VLLM_ALLOWED_LOCAL_MEDIA_PATH": "OMNI_SM_S3_PREFIXES allows media in S3.",
}
# These hold requests or a template in place of a path, and any text may be in those.
_INLINE_OR_PATH = ("OMNI_SM_WARMUP", "SM_VLLM_CHAT_TEMPLATE")
_S3_URI = re.compile(r"(?<![\w/.-])s3:/", re.IGNORECASE)
# With these, the engine's processes talk to each other on loopback.
ONE_HOST_ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# What OMNI_SM_CPU=true means to the engine. Not VLLM_TARGET_DEVICE=cpu: with that, vLLM passes over our platform.
CPU_ENVIRONMENT = ONE_HOST_ENVIRONMENT | {
    "TORCH_COMPILE_DISABLE": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # each stage would start two processes that compile CUDA code
}


def _one_or_json_list(text: str) -> Any:
    return json.loads(text) if text.startswith("[") else [text]


def _words(text: str) -> Any:
    return json.loads(text) if text.startswith("[") else re.findall(r"[^,\s]+", text)


def _directories(text: str) -> Any:
    return json.loads(text) if text.startswith("[") else [part.strip() for part in re.findall(r"[^,:]+", text)]


def _engine_path(text: str) -> str:
    if not re.fullmatch(r"[\w./{}~-]+", text) or not text.strip("/"):
        raise ValueError("expected a path such as /v1/audio/speech")
    return "/" + text.strip("/")


def _http_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query:
        raise ValueError("expected a URL such as http://127.0.0.1:8091")
    return text.rstrip("/")


def _s3_prefix(text: str) -> str:
    try:
        s3.split(text)
    except s3.LocationError:
        raise ValueError("expected s3://BUCKET or s3://BUCKET/PREFIX") from None
    return text.rstrip("/") + "/"


def _s3_prefix_or_directory(text: str) -> str:
    if text.startswith(s3.SCHEME):
        return _s3_prefix(text)
    if re.match(r"""["']|\w+:""", text):  # S3://, s3:/, an ARN or a URL would become a directory on one instance
        raise ValueError("expected s3://BUCKET/PREFIX or a directory")
    return os.path.realpath(os.path.expanduser(text))


def _lora_modules(text: str) -> dict[str, str]:
    """Reads `a=/x b=/y`, the same with commas, a JSON list, or a run of JSON objects."""
    entries: list[Any] = []
    while text := text.lstrip(", \t\r\n"):
        if text[0] in "[{":
            value, end = json.JSONDecoder().raw_decode(text)
            entries += value if isinstance(value, list) else [value]
        else:
            entries.append(re.split(r"[,\s]", text, maxsplit=1)[0])
            end = len(entries[-1])
        text = text[end:]
    modules: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry, str) and entry.startswith("{"):
            entry = json.loads(entry)
        name, path = (
            (entry.get("name"), entry.get("path")) if isinstance(entry, dict) else str(entry).partition("=")[::2]
        )
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise ValueError(f'expected NAME=PATH or {{"name": NAME, "path": PATH}}, found {entry!r}')
        if modules.setdefault(name, path) != path:
            raise ValueError(f"the name {name!r} is given to two paths")
    return modules


def _voice_aliases(text: str) -> dict[str, str]:
    pairs = [[side.strip() for side in pair.split("=")] for pair in text.split(",") if pair.strip()]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise ValueError("expected NAME=VOICE, separated by commas, such as alloy=ryan,nova=vivian")
    return {name.lower(): voice for name, voice in pairs}


def _warmup(text: str) -> Any:
    if text.lower() in ("off", "false"):
        return []
    try:
        requests = json.loads(text if text.startswith(("[", "{")) else Path(text).read_bytes())
    except OSError as error:
        raise ValueError(f"expected off, a JSON list, or a file that holds one ({error.strerror})") from None
    return [requests] if isinstance(requests, dict) else requests


_EnginePath = Annotated[str, AfterValidator(_engine_path)]
_Paths = Annotated[tuple[_EnginePath, ...], BeforeValidator(_words)]
_Place = Annotated[str, AfterValidator(_s3_prefix_or_directory)]
_Strings = Annotated[tuple[str, ...], BeforeValidator(_one_or_json_list)]


class WarmupRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    route: _EnginePath
    body: dict[str, Any]


class Settings(BaseModel):
    """Holds all settings. Build it with `from_env`. docs/settings.md describes each under its variable's name."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model_dir: Path = Field(Path("/opt/ml/model"), alias="OMNI_SM_MODEL_DIR")
    upstream: Annotated[str, AfterValidator(_http_url)] = Field("http://127.0.0.1:8091", alias="OMNI_SM_UPSTREAM")
    default_route: _EnginePath | None = Field(None, alias="OMNI_SM_DEFAULT_ROUTE")
    extra_routes: _Paths = Field((), alias="OMNI_SM_EXTRA_ROUTES")
    ws_allowed_paths: _Paths | None = Field(None, alias="OMNI_SM_WS_ALLOWED_PATHS")
    lora_dirs: Annotated[tuple[Path, ...], BeforeValidator(_directories)] = Field((), alias="OMNI_SM_LORA_DIRS")
    # None is automatic; empty is off.
    warmup: Annotated[tuple[WarmupRequest, ...] | None, BeforeValidator(_warmup)] = Field(None, alias="OMNI_SM_WARMUP")
    max_body_mb: float = Field(100, gt=0, alias="OMNI_SM_MAX_BODY_MB")
    max_queue: int = Field(256, ge=0, alias="OMNI_SM_MAX_QUEUE")
    max_concurrency: int | None = Field(None, ge=1, alias="OMNI_SM_MAX_CONCURRENCY")
    max_steps: int = Field(1000, ge=1, alias="OMNI_SM_MAX_STEPS")
    max_frames: int = Field(2000, ge=1, alias="OMNI_SM_MAX_FRAMES")
    max_outputs: int = Field(64, ge=1, alias="OMNI_SM_MAX_OUTPUTS")
    max_work: float = Field(200, gt=0, alias="OMNI_SM_MAX_WORK")
    job_timeout: float = Field(7200, gt=0, alias="OMNI_SM_JOB_TIMEOUT")
    realtime: bool = Field(False, alias="OMNI_SM_REALTIME")
    many_instances: bool = Field(False, alias="OMNI_SM_MANY_INSTANCES")
    request_timeout: float | None = Field(None, gt=0, alias="OMNI_SM_REQUEST_TIMEOUT")
    socket_idle_timeout: float = Field(300, ge=0, alias="OMNI_SM_SOCKET_IDLE_TIMEOUT")
    stall_timeout: float = Field(900, ge=0, alias="OMNI_SM_STALL_TIMEOUT")
    s3_prefixes: Annotated[tuple[Annotated[str, AfterValidator(_s3_prefix)], ...], BeforeValidator(_words)] = Field(
        (), alias="OMNI_SM_S3_PREFIXES"
    )
    voice_aliases: Annotated[dict[str, str], BeforeValidator(_voice_aliases)] = Field({}, alias="OMNI_SM_VOICE_ALIASES")
    store: _Place | None = Field(None, alias="OMNI_SM_STORE")
    adapters: _Place | None = Field(None, alias="OMNI_SM_ADAPTERS")
    adapter_cache_gb: float = Field(20, gt=0, alias="OMNI_SM_ADAPTER_CACHE_GB")
    require_tenant: bool = Field(False, alias="OMNI_SM_REQUIRE_TENANT")
    hooks: str | None = Field(None, alias="OMNI_SM_HOOKS")
    endpoint_name: str | None = Field(None, pattern=r"^[ -~]{1,255}$", alias="OMNI_SM_ENDPOINT_NAME")
    cpu: bool = Field(False, alias="OMNI_SM_CPU")
    fuse_lora: bool = Field(True, alias="OMNI_SM_FUSE_LORA")
    guard_stages: bool = Field(True, alias="OMNI_SM_GUARD_STAGES")
    allow_missing_guards: bool = Field(False, alias="OMNI_SM_ALLOW_MISSING_GUARDS")
    cuda_graphs: Annotated[Literal["auto", "off"], BeforeValidator(str.lower)] = Field(
        "auto", alias="OMNI_SM_CUDA_GRAPHS"
    )

    explicit_model: str | None = Field(None, alias="SM_VLLM_MODEL")
    hub_model: str | None = Field(None, alias="HF_MODEL_ID")
    host: str = Field("0.0.0.0", alias="SM_VLLM_HOST")
    port: int = Field(8080, ge=1, le=65535, validation_alias=AliasChoices("SAGEMAKER_BIND_TO_PORT", "SM_VLLM_PORT"))
    api_keys: _Strings = Field((), validation_alias=AliasChoices(*_SECRETS), repr=False)
    headless: bool = Field(False, alias="SM_VLLM_HEADLESS")
    enable_lora: bool = Field(False, alias="SM_VLLM_ENABLE_LORA")
    lora_modules: Annotated[dict[str, str], BeforeValidator(_lora_modules)] = Field({}, alias="SM_VLLM_LORA_MODULES")
    lora_paths: _Strings = Field((), alias="SM_VLLM_LORA_PATH")
    lora_scale: float = Field(1.0, alias="SM_VLLM_LORA_SCALE")
    lora_backend: Literal["peft", "distill"] = Field("peft", alias="SM_VLLM_LORA_BACKEND")
    max_loras: int = Field(1, ge=1, alias="SM_VLLM_MAX_LORAS")
    local_media_path: Path | None = Field(None, alias="SM_VLLM_ALLOWED_LOCAL_MEDIA_PATH")
    media_domains: Annotated[tuple[str, ...], BeforeValidator(_words)] = Field(
        (), alias="SM_VLLM_ALLOWED_MEDIA_DOMAINS"
    )
    media_redirects: bool | None = Field(None, alias="VLLM_MEDIA_URL_ALLOW_REDIRECTS")
    video_folder: str | None = Field(
        None, validation_alias=AliasChoices("VLLM_OMNI_SERVER_STORAGE__PATH", "VLLM_OMNI_STORAGE_PATH")
    )
    video_ttl: int | None = Field(None, alias="VLLM_OMNI_SERVER_STORAGE__FILE_TTL")
    # Batch Transform sets the first, and the others if the job does.
    batch: bool = Field(False, alias="SAGEMAKER_BATCH")
    transform_concurrency: int | None = Field(None, alias="SAGEMAKER_MAX_CONCURRENT_TRANSFORMS")
    transform_payload_mb: int | None = Field(None, alias="SAGEMAKER_MAX_PAYLOAD_IN_MB")

    # Every SM_VLLM_* value as written, by the name of its flag.
    engine_options: dict[str, str] = Field({}, repr=False)

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ) -> Self:
        """Parses the variables, and raises SettingsError for a bad value. An empty variable counts as unset."""
        values = {name: value.strip() for name, value in environ.items() if value.strip()}
        _warn_of_empty(environ)
        _warn_of_unknown(values, [field.alias for field in cls.model_fields.values() if field.alias])
        check_paths(values)
        if "OMNI_SM_ADAPTERS" in values:
            values.setdefault("SM_VLLM_ENABLE_LORA", "true")
        options = {
            name.removeprefix(_ENGINE).lower().replace("_", "-"): value
            for name, value in sorted(values.items())
            if name.startswith(_ENGINE) and name != _ENGINE
        }
        try:
            settings = cls.model_validate({**values, "engine_options": options})
        except ValidationError as error:
            raise _explain(error, values) from None
        if settings.adapters and not settings.enable_lora:
            raise SettingsError("OMNI_SM_ADAPTERS cannot be used while SM_VLLM_ENABLE_LORA is false. Unset that.")
        return settings

    @property
    def closed_places(self) -> dict[str, str]:
        """Returns the prefixes and directories that callers must not name, by their variable."""
        places = {"OMNI_SM_STORE": self.store, "OMNI_SM_ADAPTERS": self.adapters}
        return {name: place for name, place in places.items() if place}

    @property
    def can_link(self) -> bool:
        """Says whether results can be given as links, which takes a store in S3."""
        return (self.store or "").startswith(s3.SCHEME)

    @property
    def uses_s3(self) -> list[str]:
        """Returns the variables that name something in S3."""
        named = [name for name, place in self.closed_places.items() if place.startswith(s3.SCHEME)]
        return ["OMNI_SM_S3_PREFIXES", *named] if self.s3_prefixes else named

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)

    @property
    def video_seconds(self) -> int | None:
        """Returns how long a job's video is kept, or None for no limit.

        A user's own folder gets no default, as the engine's expiry would remove every old file in it.
        """
        return self.video_ttl or (None if self.video_folder else 3600)

    @cached_property
    def model(self) -> str | None:
        if self.explicit_model:
            return self.explicit_model
        # An artifact that holds nothing but adapters goes with a base model from the hub.
        if self.model_dir.is_dir() and any(entry.name != "adapters" for entry in self.model_dir.iterdir()):
            return str(self.model_dir)
        return self.hub_model

    @property
    def model_dirs(self) -> tuple[Path, ...]:
        """Returns the model directory, and the model itself where that is another local directory."""
        named = [Path(self.explicit_model)] if self.explicit_model and os.path.isdir(self.explicit_model) else []
        return tuple(dict.fromkeys(path.resolve() for path in (self.model_dir, *named)))

    @property
    def adapter_roots(self) -> tuple[Path, ...]:
        return (*self.model_dirs, *(path.resolve() for path in (*_MODEL_MOUNTS, *self.lora_dirs)))

    @property
    def adapter_folders(self) -> list[Path]:
        """Returns the model's folders `adapters`, except one that OMNI_SM_ADAPTERS has taken over."""
        folders = (root / "adapters" for root in self.model_dirs)
        return [folder for folder in folders if os.path.realpath(folder) != self.adapters]

    @cached_property
    def adapter_sources(self) -> dict[str, str]:
        """Returns the location of each adapter known at start-up, by name.

        Where names collide, SM_VLLM_LORA_MODULES wins over a folder, and a folder over a file.
        """
        entries = [entry for folder in self.adapter_folders for entry in sorted(folder.glob("[!.]*"))]
        files = {file.stem: str(file) for file in entries if file.suffix.lower() == ".safetensors" and file.is_file()}
        folders = {it.name: str(it) for it in entries if it.is_dir() and not it.name.startswith("__")}
        return files | folders | {name: self.locate(path) for name, path in self.lora_modules.items()}

    def is_loose_adapter(self, name: str) -> bool:
        """Returns whether it is a bare file in adapters/. Unlike any other, a broken one lets the server start."""
        return name not in self.lora_modules and os.path.isfile(self.adapter_sources.get(name, ""))

    def locate(self, path: str) -> str:
        """Makes a relative path absolute if it exists. If it does not, it may be a hub id."""
        for root in (*self.model_dirs, Path.cwd()):
            if os.path.exists(root / path):
                return str(root / path)
        return path


def check_paths(variables: Mapping[str, str]) -> None:
    """Raises for an s3:// value in a variable that takes only paths, where it would be taken for a missing file."""
    for name, advice in _PATHS_ONLY.items():
        value = variables.get(name, "").strip()
        if _S3_URI.match(value) if name in _INLINE_OR_PATH else _S3_URI.search(value):
            raise SettingsError(f"{name} takes only paths in the container, and not s3://. {advice}")


def inside(path: str, roots: tuple[Path, ...]) -> Path | None:
    """Returns the path with its links resolved if that lies in one of the roots, or else None."""
    if "\0" in path or len(path) > PATH_MAX:
        return None
    resolved = Path(os.path.realpath(path))
    return resolved if any(resolved.is_relative_to(root) for root in roots) else None


def cpu_requested() -> bool:
    return switched_on(CPU_SWITCH)


def render_timeouts() -> tuple[float, float]:
    """Returns the seconds for which a render may stall and a job may run, for the engine's process."""
    settings = Settings.from_env({name: os.environ.get(name, "") for name in (STALL_SETTING, JOB_SETTING)})
    return settings.stall_timeout, settings.job_timeout


def switched_on(name: str) -> bool:
    """Reads one boolean variable, for the engine's processes, which have no use for the other settings."""
    try:
        return TypeAdapter(bool).validate_python(os.environ.get(name, "").strip())
    except ValidationError:
        return False


def _warn_of_empty(environ: Mapping[str, str]) -> None:
    """Warns of empty SM_VLLM_* variables, as AWS's image takes one for a switch that is on."""
    for name, value in environ.items():
        if name.startswith(_ENGINE) and not value.strip():
            log.warning("%s is empty and is ignored. To switch a flag on, write %s=true.", name, name)


def _warn_of_unknown(values: Mapping[str, str], known: list[str]) -> None:
    for name in values:
        if name.startswith(_OURS) and name not in known:
            as_engine_flag = _ENGINE + name.removeprefix(_OURS)
            nearest = [as_engine_flag] if as_engine_flag in known else difflib.get_close_matches(name, known, 1, 0)
            log.warning("%s is not a setting and is ignored. Did you mean %s?", name, nearest[0])


def _explain(error: ValidationError, values: Mapping[str, str]) -> SettingsError:
    problems = []
    for problem in error.errors():
        name, *inside = map(str, problem["loc"])
        shown = name if name in _SECRETS else f"{name}={values[name]!r}"
        where = f" (at {'.'.join(inside)})" if inside else ""
        problems.append(f"{shown} cannot be used: {problem['msg'].removeprefix('Value error, ')}{where}.")
    return SettingsError(" ".join(problems))
