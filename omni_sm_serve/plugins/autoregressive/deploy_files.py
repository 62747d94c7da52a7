"""Adds each family's streaming settings to the deploy file that the engine ships for it. A user's own file wins."""

import functools
from importlib.resources import files
from pathlib import Path
from typing import Any

from vllm_omni.config import stage_config
from vllm_omni.engine.arg_utils import OmniEngineArgs

from omni_sm_serve import models
from omni_sm_serve.logs import log


def patch() -> None:
    resolve, create_engine_config = stage_config.resolve_deploy_yaml, OmniEngineArgs.create_engine_config
    packaged = {
        Path(str(files("vllm_omni") / "deploy" / family.streaming.deploy_file)).resolve(): family.streaming.settings
        for family in models.families()
        if family.streaming
    }

    @functools.wraps(resolve)
    def with_our_settings(path: str | Path) -> Any:
        deploy = resolve(path)
        if settings := packaged.get(Path(path).resolve()):
            for connector in deploy["connectors"].values():
                connector["extra"] |= settings
        return deploy

    @functools.wraps(create_engine_config)
    def naming_what_is_missing(arguments: Any, *more: Any, **options: Any) -> Any:
        config = create_engine_config(arguments, *more, **options)
        if arguments.stage_id == 0:
            _log_missing_settings(config.model_config)
        return config

    stage_config.resolve_deploy_yaml = with_our_settings
    OmniEngineArgs.create_engine_config = naming_what_is_missing


def _log_missing_settings(model: Any) -> None:
    streaming = models.of_model_type(model.hf_config.model_type).streaming
    if streaming is None:
        return
    given = model.stage_connector_config["extra"]
    if missing := [f"{name}: {value}" for name, value in streaming.settings.items() if name not in given]:
        log.warning(
            "Your deploy file is used as it is, so %s. To avoid that, add to its connector's extra: %s",
            streaming.without_them,
            "; ".join(missing),
        )
