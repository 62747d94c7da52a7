"""What `serve` would make of the settings: the engine's command line, and the adapters."""

import os
import shlex
from collections.abc import Iterator, Mapping

from omni_sm_serve.adapters.files import inspect_adapter
from omni_sm_serve.adapters.layers import ModelLayers
from omni_sm_serve.doctor.finding import Finding
from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.errors import BadRequestError, SettingsError
from omni_sm_serve.gateway.request.s3_media import Store
from omni_sm_serve.protocol.routes import route_table
from omni_sm_serve.settings import Settings


def check_configuration(environ: Mapping[str, str], engine_version: str) -> Iterator[Finding]:
    try:
        settings = Settings.from_env(environ)
        yield from _command(settings, environ, engine_version)
        yield from _adapters(settings)
        route_table(settings)
        Store(settings)  # raises without boto3
    except (SettingsError, OSError) as error:
        yield Finding("fail", "settings", str(error))


def _command(settings: Settings, environ: Mapping[str, str], engine_version: str) -> Iterator[Finding]:
    if not settings.model:  # as in an image build
        yield Finding("warn", "model", f"none. Set SM_VLLM_MODEL or HF_MODEL_ID, or put one in {settings.model_dir}.")
        return
    if os.path.isabs(settings.model) and not os.path.exists(settings.model):
        yield Finding("fail", "model", f"{settings.model} does not exist.")
    command = engine_command(settings, port=0, version=engine_version, scratch="SCRATCH", environ=environ)

    def masked(word: str) -> str:
        for secret in sorted(command.secrets, key=len, reverse=True):
            word = word.replace(secret, "***")
        return shlex.quote(word)

    added = {name: value for name, value in sorted(command.environment.items()) if environ.get(name) != value}
    yield Finding("ok", "listens on", f"{settings.host}:{settings.port}")
    yield Finding("ok", "command", " ".join(["vllm", *map(masked, command.arguments)]))
    yield Finding("ok", "environment", " ".join(f"{name}={masked(value)}" for name, value in added.items()))


def _adapters(settings: Settings) -> Iterator[Finding]:
    sources = [(f"adapter {name}", path) for name, path in settings.adapter_sources.items()]
    if sources and not settings.enable_lora:
        names = ", ".join(settings.adapter_sources)
        yield Finding("warn", "adapters", f"{names} cannot be chosen without SM_VLLM_ENABLE_LORA=true.")
        sources = []
    if settings.lora_backend == "peft" and settings.lora_paths:
        default = settings.locate(settings.lora_paths[0])
        sources += [] if os.path.isfile(default) else [("default adapter", default)]
    if not sources and not settings.adapter_sources:
        yield Finding("ok", "adapters", "none")
    layers = ModelLayers.read(settings.model if sources else None)
    for subject, path in sources:
        try:
            adapter = inspect_adapter(subject.removeprefix("adapter "), path, layers)
        except BadRequestError as error:
            yield Finding("fail", subject, str(error))
        else:
            detail = (
                "no such directory, so taken for a hub id; not checked" if adapter.on_hub else f"rank {adapter.rank}"
            )
            yield Finding("ok", subject, f"{adapter.path} ({detail})")
