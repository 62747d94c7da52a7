"""Applies a diffusion model's adapters in the engine's place.

Every engine process loads this plugin, so it does nothing unless its setting is on.
"""

from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.logs import configure_logging, log
from omni_sm_serve.plugin_api import SWITCH, describe, plugin_obstacle
from omni_sm_serve.plugins.lora.recompile_limit import raise_recompile_limit
from omni_sm_serve.settings import switched_on


def install() -> None:
    if not switched_on(SWITCH):
        return
    configure_logging()
    if obstacle := plugin_obstacle(switched_on=True, version=engine_version()):
        log.warning(describe("engine", obstacle))
        raise_recompile_limit()
        return
    from omni_sm_serve.plugins.lora import worker

    worker.patch()
