"""Adds each family's streaming settings to the deploy file that the engine ships for it. A user's own file wins."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from omni_sm_serve import models
from omni_sm_serve.logs import log


def add_our_settings(resolve: Callable[..., Any], path: str | Path) -> Any:
    deploy = resolve(path)
    for streaming in filter(None, (family.streaming for family in models.families())):
        if Path(path).resolve() == Path(str(files("vllm_omni") / "deploy" / streaming.deploy_file)).resolve():
            for connector in deploy["connectors"].values():
                connector["extra"] |= streaming.settings
    return deploy


def log_missing_settings(create: Callable[..., Any], arguments: Any, *more: Any, **options: Any) -> Any:
    config = create(arguments, *more, **options)
    if arguments.stage_id == 0:
        _log_missing(config.model_config)
    return config


def _log_missing(model: Any) -> None:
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
