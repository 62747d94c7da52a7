"""Runs the gateway in front of an engine that is already up at OMNI_SM_UPSTREAM: `uvicorn omni_sm_serve.app:app`."""

from omni_sm_serve.engine.relay import Relay
from omni_sm_serve.gateway.middleware import Gateway
from omni_sm_serve.logs import configure_logging
from omni_sm_serve.serve.tuning import tune_process
from omni_sm_serve.settings import Settings

__all__ = ["app"]

configure_logging()
tune_process()
_settings = Settings.from_env()
app = Gateway(Relay(_settings.upstream), _settings)
