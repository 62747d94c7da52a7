"""Run vLLM-Omni on Amazon SageMaker."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omni_sm_serve.gateway.middleware import SageMakerMiddleware
    from omni_sm_serve.protocol.routes import FORM_DATA_ROUTES, WS_ALLOWED_PATHS

__version__ = "0.1.0"
__all__ = ["FORM_DATA_ROUTES", "WS_ALLOWED_PATHS", "SageMakerMiddleware"]

# Loaded on first use: the command line and every engine process import this package.
_HOMES = {
    "FORM_DATA_ROUTES": "protocol.routes",
    "WS_ALLOWED_PATHS": "protocol.routes",
    "SageMakerMiddleware": "gateway.middleware",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
