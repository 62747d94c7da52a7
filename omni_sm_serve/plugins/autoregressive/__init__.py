"""Keeps the stages alive. Every engine process loads this, so without its setting it does nothing."""

from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.logs import configure_logging, log
from omni_sm_serve.plugin_api import STAGES_SWITCH, version_obstacle
from omni_sm_serve.settings import switched_on


def install() -> None:
    if not switched_on(STAGES_SWITCH):
        return
    configure_logging()
    if obstacle := version_obstacle(engine_version()):
        log.warning("The stages are not guarded, because %s.", obstacle)
        return
    from omni_sm_serve.plugins import diffusion
    from omni_sm_serve.plugins.autoregressive import adapters, deploy_files, requests

    adapters.patch()
    deploy_files.patch()
    requests.patch()
    diffusion.patch()
