"""Takes over a diffusion model's adapters. Every engine process loads this, so without its setting it does nothing."""

from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.logs import configure_logging, log
from omni_sm_serve.plugin_api import SWITCH, describe, plugin_obstacle
from omni_sm_serve.settings import switched_on

_RECOMPILE_LIMIT = 64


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


def raise_recompile_limit() -> None:
    """The engine's LoRA layers compile a block again for each set of layers. Past the limit, it stays uncompiled."""
    from torch._dynamo import config

    try:
        # The default, because from torch 2.12 a value that is set holds only in the thread that set it.
        limit = config._config["recompile_limit"]
        limit.default = max(limit.default, _RECOMPILE_LIMIT)
    except (AttributeError, KeyError):
        log.warning("The recompile limit of this version of torch cannot be raised.")
