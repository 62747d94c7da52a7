"""Installs CUDA graphs and other speed-ups. Every engine process loads this, so without its setting it does nothing."""

import os

from omni_sm_serve import models
from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.logs import configure_logging, log
from omni_sm_serve.plugin_api import GRAPHS_SWITCH, version_obstacle
from omni_sm_serve.plugins.models import hook


def install() -> None:
    if os.environ.get(GRAPHS_SWITCH, "").strip().lower() != "auto":
        return
    configure_logging()
    if obstacle := version_obstacle(engine_version()):
        log.warning("The speed-ups are off, because %s.", obstacle)
        return
    from omni_sm_serve.plugins.speedups import worker

    worker.patch()
    for family in models.families():
        if install_speedups := hook(family.name, "install_speedups"):
            install_speedups()
