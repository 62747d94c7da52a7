"""Validates the settings as `serve` would, and reports the engine's command line and the adapters."""

import os
import shlex
from collections.abc import Iterator, Mapping

from omni_sm_serve import s3
from omni_sm_serve.doctor.adapters import check_adapters
from omni_sm_serve.doctor.finding import Finding
from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.errors import SettingsError
from omni_sm_serve.hooks import Hooks
from omni_sm_serve.plugin_api import FeatureStatus
from omni_sm_serve.protocol.routes import route_table
from omni_sm_serve.settings import Settings


def check_configuration(
    environ: Mapping[str, str], engine_version: str, statuses: Mapping[str, FeatureStatus]
) -> Iterator[Finding]:
    try:
        settings = Settings.from_env(environ)
        yield from _command(settings, environ, engine_version)
        yield from check_adapters(settings, statuses)
        route_table(settings)
        Hooks.load(settings)
        s3.check_installed(settings.uses_s3)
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
